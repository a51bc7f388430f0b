"""`data=text`: documents, joined and cut into rows."""

from dataclasses import dataclass

from pydantic import PositiveInt

from lmexp.contracts import Dataset, Tokenizer
from lmexp.data.corpus import corpus_dataset, fitted_to_files, tokenized
from lmexp.data.encoding import Encoder
from lmexp.data.source import FileSource


@dataclass(kw_only=True)
class Text(FileSource):
    """Text from files, folders, globs or a hub data set."""

    column: str = "text"
    seq_len: PositiveInt = 128
    isolate_documents: bool = False
    parse_special_tokens: bool = False
    streaming: bool = False
    shards: PositiveInt = 16
    shuffle_buffer: PositiveInt = 1000
    val_documents: PositiveInt = 1000

    def load(self, tokenizer: Tokenizer) -> Dataset:
        files = self.find_splits()
        tokenizer = fitted_to_files(tokenizer, files.train + files.validation, self.column)
        encoder = Encoder(tokenizer, self.parse_special_tokens)
        train = tokenized(files.train, self.column, encoder)
        validation = (
            tokenized(files.validation, self.column, encoder) if files.validation else self.val_fraction
        )
        return corpus_dataset(
            train, validation, tokenizer, self.seq_len, self.isolate_documents, files.warnings
        )
