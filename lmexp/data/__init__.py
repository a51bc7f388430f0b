"""Tokenizers, data sources and the loader. Importing this does not load torch."""

from lmexp.data.chat.masking import chat_prompt
from lmexp.data.chat.source import Chat
from lmexp.data.loader import batches, collate
from lmexp.data.mix import Mix
from lmexp.data.readers import read_records, read_text
from lmexp.data.record import Record
from lmexp.data.stdlib import Stdlib
from lmexp.data.text import Text
from lmexp.data.tokenizer import Bytes, Chars, HuggingFace, load_tokenizer, tokenizer_node
from lmexp.data.tokens import Tokens

__all__ = [
    "Bytes",
    "Chars",
    "Chat",
    "HuggingFace",
    "Mix",
    "Record",
    "Stdlib",
    "Text",
    "Tokens",
    "batches",
    "chat_prompt",
    "collate",
    "load_tokenizer",
    "read_records",
    "read_text",
    "tokenizer_node",
]
