"""`data=preference`: pairs of a chosen and a rejected reply. A row holds whole pairs, each as two documents."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lmexp.contracts import Dataset, Tokenizer
from lmexp.data.cache import Entry, cached, files_digest
from lmexp.data.chat.conversations import Conversation
from lmexp.data.chat.pairs import TextPair, is_plain_text, read_chat_pair, read_text_pair, shared_length
from lmexp.data.chat.templated import TemplatedSource, records_of
from lmexp.data.io.record import Record
from lmexp.data.lengths import SizedRows, share
from lmexp.data.packing import StoredSequences, sequence_dataset, write_sequences
from lmexp.data.prompts import PromptEncoder
from lmexp.data.sources.base import no_data
from lmexp.data.tokenizers.alphabet import fitted
from lmexp.data.tokenizers.encoding import in_parallel
from lmexp.errors import UserError

Document = tuple[np.ndarray, np.ndarray]  # ids, and the loss mask

ROWS_VERSION = 1  # raised when the same files come to give other rows, so that no older cache serves them


class StoredPairs(StoredSequences):
    """Each two sequences are one item."""

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        self.sides, self.lengths = StoredSequences(entry), self.lengths.reshape(-1, 2).sum(axis=1)

    def documents(self, index: int, limit: int) -> list[Document]:
        return [self.sides.read(2 * index + side, limit) for side in (0, 1)]


@dataclass(kw_only=True)
class Preference(SizedRows, TemplatedSource):
    chat: bool = False
    pack: bool = True
    ignore_fields: list[str] | None = None

    def load(self, tokenizer: Tokenizer) -> Dataset:
        files = self.find_splits()
        every = files.train + files.validation
        if (first := next(records_of(files.train), None)) is None:
            raise no_data(files.train)
        plain = self._is_plain(first)
        key, texts = (
            files_digest(every),
            (json.dumps(each.fields, ensure_ascii=False, default=str) for each in records_of(every)),
        )
        tokenizer = (
            fitted(tokenizer, key, texts) if plain else self.with_template(tokenizer, key, texts, files.warnings)
        )
        if plain and getattr(tokenizer, "chat_template", None):
            files.warnings.append(
                "These pairs are strings, and are used as they are. data.chat=true applies the template."
            )
        stores = [self._tokenized(part, tokenizer, plain) for part in (files.train, files.validation) if part]
        lengths = np.concatenate([store.lengths for store in stores])
        seq_len = self.row_length(lengths)
        for store in stores:
            if store.lengths.min() > seq_len:
                what = "A row must hold the prompt twice and both replies. Every pair is over"
                raise UserError(*self.overlong_note(what, store.lengths, len(store.lengths), seq_len))
        counts = {"dropped_too_long": int((lengths > seq_len).sum())}
        counts["dropped_equal"] = sum(store.summary["dropped_equal"] for store in stores)
        total = len(lengths) + counts["dropped_equal"]
        what = "Pairs dropped because their two sides together are over"
        warnings = self.overlong_note(what, lengths, counts["dropped_too_long"], seq_len)
        if counts["dropped_equal"]:
            warnings.append(f"Pairs dropped because their replies are equal: {share(counts['dropped_equal'], total)}.")
        dataset = sequence_dataset(
            [(store, np.flatnonzero(store.lengths <= seq_len)) for store in stores],
            self.val_fraction,
            tokenizer,
            self,
            seq_len=seq_len,
            limit=seq_len,
            pack=self.pack,
            statistics={"pairs": total, "longest_pair": int(lengths.max()), **counts},
            warnings=warnings,
        )
        return replace(files.noted_in(dataset), isolated=True, kind="preference", chat=not plain)

    @property
    def _ignored(self) -> list[str]:
        return [name.strip().lower() for name in self.ignore_fields or ()]

    def _is_plain(self, record: Record) -> bool:
        return not self.chat and is_plain_text(record, self._ignored)

    def _tokenized(self, files: Sequence[str], tokenizer: Any, plain: bool) -> StoredPairs:
        def build(folder: Path) -> dict[str, Any]:
            encoder, counts = PromptEncoder(tokenizer), Counter[str]()

            def encode(record: Record) -> list[Document]:
                if plain and not self._is_plain(record):
                    raise record.error("the first pair is plain strings, and this one is a chat. Set data.chat=true.")
                pair: Any = read_text_pair(record) if plain else read_chat_pair(record, self._ignored)
                try:
                    return _text_documents(pair, encoder) if plain else [_chat_document(each, encoder) for each in pair]
                except UserError as error:
                    raise record.error(str(error)) from None

            def sequences() -> Iterator[Document]:
                for _, (chosen, rejected) in in_parallel(encode, records_of(files)):
                    counts[kind := "equal" if np.array_equal(chosen[0], rejected[0]) else "kept"] += 1
                    yield from (chosen, rejected) if kind == "kept" else ()
                if not counts["kept"]:
                    raise UserError(f"In every pair of {files[0]} the replies are equal.") if counts else no_data(files)

            return write_sequences(sequences(), folder) | {"dropped_equal": counts["equal"]}

        rendering = None if plain else (tokenizer.chat_template, tokenizer.named_tokens, tokenizer.tokens_in_text)
        key = "preference", ROWS_VERSION, files_digest(files), self._ignored, tokenizer.fingerprint, rendering
        return StoredPairs(cached(key, build))


def _text_documents(pair: TextPair, encoder: PromptEncoder) -> list[Document]:
    """A token may span the prompt's end, so the replies begin where the ids first differ from the prompt's."""
    if (end := encoder.tokenizer.separator_id) is None:
        raise UserError("the tokenizer has no token to end a reply with.")
    spelled = encoder.tokenizer.decode([end])
    documents = [[*encoder(side.removesuffix(spelled)), end] for side in pair.sides]
    shared = shared_length(encoder(pair.prompt), *(ids[:-1] for ids in documents))
    if not shared:  # the first token would have nothing to be predicted from
        documents, shared = [[end, *ids] for ids in documents], 1
    return [(np.array(ids), np.arange(len(ids)) >= shared) for ids in documents]


def _chat_document(conversation: Conversation, encoder: PromptEncoder) -> Document:
    """As in TRL, the last reply runs to the end of the text."""
    ids, loss_mask, *_ = encoder.chat().conversation(conversation)
    if not loss_mask[1:].any():
        raise UserError("the chat template leaves nothing of a reply.")
    if conversation.messages[-1]["role"] == "assistant":
        loss_mask[np.flatnonzero(loss_mask)[-1] :] = True
    return ids, loss_mask
