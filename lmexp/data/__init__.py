"""Tokenizers, data sources and the loader. Importing this does not load torch."""

from lmexp.data.loader import batches, collate
from lmexp.data.records import Record, read_records, read_text
from lmexp.data.stdlib import Stdlib
from lmexp.data.text import Text
from lmexp.data.tokenizer import Bytes, Chars, HuggingFace, load_tokenizer, tokenizer_node

__all__ = [
    "Bytes",
    "Chars",
    "HuggingFace",
    "Record",
    "Stdlib",
    "Text",
    "batches",
    "collate",
    "load_tokenizer",
    "read_records",
    "read_text",
    "tokenizer_node",
]
