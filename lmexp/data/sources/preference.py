"""`data=preference`: pairs of a chosen and a rejected reply. A row holds whole pairs, each as two documents."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lmexp.contracts import Dataset, Tokenizer
from lmexp.data.cache import Entry, files_digest
from lmexp.data.chat.conversations import ChatRow
from lmexp.data.chat.pairs import TextPair, is_plain_text, pair_columns, read_chat_pair, read_text_pair
from lmexp.data.chat.rendering import unused
from lmexp.data.chat.template import shared_length
from lmexp.data.chat.templated import Document, Encoded, TemplatedSource, notes_on, records_of, tokenized
from lmexp.data.io.record import Record
from lmexp.data.lengths import SizedRows
from lmexp.data.packing import StoredSequences, sequence_dataset
from lmexp.data.prompts import PromptEncoder
from lmexp.data.sources.base import no_data
from lmexp.errors import UserError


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

    def load(self, tokenizer: Tokenizer) -> Dataset:
        files = self.find_splits()
        every = files.train + files.validation
        if (first := next(records_of(files.train), None)) is None:
            raise no_data(files.train)
        plain = not self.chat and is_plain_text(pair_columns(first, self.ignored))
        texts = (json.dumps(each.fields, ensure_ascii=False, default=str) for each in records_of(every))
        prepare = self.for_strings if plain else self.with_template
        tokenizer = prepare(tokenizer, files_digest(every), texts, files.warnings)
        key, encode = ("preference", plain, self.ignored), partial(self._encoded, plain)
        parts = filter(None, (files.train, files.validation))
        stores = [StoredPairs(tokenized(part, tokenizer, key, encode)) for part in parts]
        lengths = np.concatenate([store.lengths for store in stores])
        seq_len = self.row_length(lengths)
        for store in stores:
            if store.lengths.min() > seq_len:
                what = "A row must hold the prompt twice and both replies. Every pair is over"
                raise UserError(*self.overlong_note(what, store.lengths, len(store.lengths), seq_len))
        counts = sum((Counter(store.summary["counts"]) for store in stores), Counter[str]())
        counts["dropped_too_long"] = int((lengths > seq_len).sum())
        dropped = {name: counts[name] for name in ("dropped_too_long", "dropped_equal", "dropped_by_label")}
        what = "Pairs dropped because their two sides together are over"
        warnings = self.overlong_note(what, lengths, counts["dropped_too_long"], seq_len) + notes_on("Pairs", counts)
        dataset = sequence_dataset(
            [(store, np.flatnonzero(store.lengths <= seq_len)) for store in stores],
            self.val_fraction,
            tokenizer,
            self,
            seq_len=seq_len,
            limit=seq_len,
            pack=self.pack,
            statistics={"pairs": counts["rows"], "longest_pair": int(lengths.max()), **dropped},
            warnings=warnings,
        )
        return replace(files.noted_in(dataset), isolated=True, kind="preference", chat=not plain)

    def _encoded(self, plain: bool, record: Record, encoder: PromptEncoder) -> Encoded:
        columns = pair_columns(record, self.ignored)
        if plain and not is_plain_text(columns):
            raise UserError("the first pair is plain strings, and this one is a chat. Set data.chat=true.")
        if plain:
            documents, losses = _text_documents(read_text_pair(record, columns), encoder)
        else:
            if not isinstance(columns["chosen"], list):
                encoder.refuse_templated(columns.get("prompt"))
            documents, losses = _chat_documents(read_chat_pair(record, columns, self.ignored), encoder)
        if documents and np.array_equal(documents[0][0], documents[1][0]):
            return [], Counter(dropped_equal=1)
        return documents, losses


def _text_documents(pair: TextPair, encoder: PromptEncoder) -> Encoded:
    """A token may span the prompt's end, so the replies begin where the ids first differ from the prompt's."""
    if not pair.wanted:
        return [], Counter(dropped_by_label=1)
    if (end := encoder.tokenizer.separator_id) is None:
        raise UserError("the tokenizer has no token to end a reply with.")
    ends = tuple(encoder.tokenizer.decode([each]) for each in encoder.tokenizer.stop_ids)
    sides = [encoder(pair.prompt + each) + [end] * (not each.rstrip().endswith(ends)) for each in pair.replies]
    prompt = encoder(pair.prompt, losses := unused(pair.unused_columns))
    shared = min(shared_length(prompt, ids[:-1]) for ids in sides)
    if not shared:  # the first token would have nothing to be predicted from
        sides, shared = [[end, *ids] for ids in sides], 1
    return [(np.array(ids), np.arange(len(ids)) >= shared) for ids in sides], losses


def _chat_documents(sides: list[ChatRow], encoder: PromptEncoder) -> Encoded:
    if not sides[0].wanted:
        return [], Counter(dropped_by_label=1)
    chosen, rejected = chats = [encoder.chat().row(side) for side in sides]
    for (conversation, *_), (_, loss_mask, _) in zip(sides, chats, strict=True):
        if not loss_mask[1:].any():
            raise UserError("nothing of a reply is left to score: it is masked, or the chat template drops it.")
        if len(conversation.messages) - 1 in conversation.replies:  # as in TRL, it runs to the end of the text
            loss_mask[np.flatnonzero(loss_mask)[-1] :] = True
    return [chosen[:2], rejected[:2]], chosen.losses | rejected.losses
