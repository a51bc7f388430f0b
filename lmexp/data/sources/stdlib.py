"""`data=stdlib`: the running Python's own library source, so that a first run needs no download."""

import os
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from lmexp.contracts import Dataset, Tokenizer, derive_seed
from lmexp.data.limits import SeqLen
from lmexp.data.sources.corpus import corpus_dataset, tokenized
from lmexp.data.tokenizers.alphabet import fitted_to_files
from lmexp.data.tokenizers.encoding import Encoder
from lmexp.errors import UserError

VALIDATION_BYTES = 200_000
# Other people's packages, generated tables, and what only some distributions install.
LEFT_OUT = {"encodings", "ensurepip", "idlelib", "lib2to3", "pydoc_data", "test", "tests", "tkinter", "turtledemo"}


@dataclass(kw_only=True)
class Stdlib:
    """Each file is a document, and a few whole files validate."""

    seq_len: SeqLen = 128
    isolate_documents: bool = False

    def load(self, tokenizer: Tokenizer) -> Dataset:
        train, validation = _split(Path(sysconfig.get_path("stdlib")))
        tokenizer = fitted_to_files(tokenizer, train + validation, column="")
        train_corpus, val_corpus = (tokenized(files, "", Encoder(tokenizer)) for files in (train, validation))
        return corpus_dataset(train_corpus, val_corpus, tokenizer, self.seq_len, self.isolate_documents)


def _split(root: Path) -> tuple[list[str], list[str]]:
    paths = []
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name.isidentifier() and name not in LEFT_OUT]
        paths += [
            Path(folder, name)
            for name in names
            if name.endswith(".py") and not name.startswith(("_sysconfigdata", "sitecustomize"))
        ]
    train, validation, held_bytes = [], [], 0
    for path in sorted(paths, key=lambda path: derive_seed(path.relative_to(root).as_posix())):
        size = path.stat().st_size
        if held_bytes < VALIDATION_BYTES and 1000 < size < VALIDATION_BYTES / 8:
            validation.append(str(path))
            held_bytes += size
        elif size > 100:
            train.append(str(path))
    if not train or not validation:
        raise UserError(f"This Python has no library source in {root}: use data=text data.path=FILE.")
    return train, validation
