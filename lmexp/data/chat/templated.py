"""What the sources of conversations share: the choice of a chat template, and of the tokens that it needs."""

import itertools
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from lmexp.contracts import Tokenizer
from lmexp.data.io.readers import file_records, read_text
from lmexp.data.io.record import Record
from lmexp.data.sources.base import FileSource
from lmexp.data.tokenizers.alphabet import fitted
from lmexp.data.tokenizers.vocabulary import Vocabulary
from lmexp.errors import UserError

SHIPPED_TEMPLATES = {path.stem: path for path in Path(__file__).with_name("templates").glob("*.jinja")}


@dataclass(kw_only=True)
class TemplatedSource(FileSource):
    template: str = "auto"
    special_tokens: list[str] | None = None

    def with_template(self, tokenizer: Tokenizer, key: Any, texts: Iterable[str], warnings: list[str]) -> Vocabulary:
        """Changes nothing in a tokenizer that it has returned before, as on resume. `texts` are for an alphabet."""
        if not isinstance(tokenizer, Vocabulary):
            raise UserError("Conversations need tokenizer=bytes, tokenizer=chars or a Hugging Face tokenizer.")
        source, special_tokens = tokenizer.chat_template, list(self.special_tokens or ())
        if self.template == "auto" and not source:
            warnings.append("The tokenizer has no chat template, so it is given ChatML.")
        if self.template != "auto" or not source:
            source = self._template_source()
            special_tokens += _special_tokens_in(source)
        tokenizer = cast(
            Vocabulary, fitted(tokenizer, (key, source), itertools.chain([source, string.printable], texts))
        )
        pad = {"pad_token": "<|pad|>"} if self.template == "instructlab" else {}
        return tokenizer.extended(source, [*special_tokens, *pad.values()], self.special_tokens or (), **pad)

    def _template_source(self) -> str:
        name = "chatml" if self.template == "auto" else self.template
        if name in SHIPPED_TEMPLATES:
            return read_text(SHIPPED_TEMPLATES[name])
        if "{{" in name:
            return name
        if not Path(name).expanduser().is_file():
            raise UserError(
                f"data.template must be auto, {', '.join(sorted(SHIPPED_TEMPLATES))} or a Jinja file that exists."
            )
        source = read_text(name)
        if "{{" not in source:
            raise UserError(f"data.template: {name} is not a Jinja template.")
        self.resolved_config = {"template": source}  # so that the run folder alone can resume
        return source


def records_of(files: Sequence[str]) -> Iterator[Record]:
    return itertools.chain.from_iterable(map(file_records, files))


def _special_tokens_in(template: str) -> list[str]:
    """Those that look like `<|this|>`. Templates also spell a role's token as `'<|' + role + '|>'`."""
    spelled = re.findall(r"<\|[\w.:/-]+\|>", template)
    if re.search(r"<\|[^|]*\brole\b[^|]*\|>", template):
        spelled += ["<|system|>", "<|user|>", "<|assistant|>"]
    return spelled
