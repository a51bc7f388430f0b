"""Give `tokenizer=chars` the characters of the data, where the config names none."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lmexp.contracts import Tokenizer
from lmexp.data.cache import cached, files_digest
from lmexp.data.io.bad_rows import BadRows
from lmexp.data.io.documents import documents
from lmexp.data.tokenizers.options import Chars


def needs_alphabet(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, Chars) and not tokenizer.alphabet


def fitted(tokenizer: Tokenizer, key: Any, texts: Iterable[str]) -> Tokenizer:
    """The tokenizer, with the characters of `texts` as its alphabet if it is waiting for one."""

    def build(_: Path) -> dict[str, Any]:
        characters: set[str] = set()
        for text in texts:
            characters.update(text)
        return {"alphabet": "".join(sorted(characters))}

    return Chars(**cached(("alphabet", key), build).summary) if needs_alphabet(tokenizer) else tokenizer


def fitted_to_files(tokenizer: Tokenizer, files: Sequence[str], column: str, max_bad_rows: int = 0) -> Tokenizer:
    if not needs_alphabet(tokenizer):
        return tokenizer
    texts = itertools.chain.from_iterable(documents(files, column, Counter(), BadRows(max_bad_rows, quiet=True)))
    return fitted(tokenizer, (files_digest(files), column), texts)
