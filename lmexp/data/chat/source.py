"""`data=chat`: conversations, of which only the assistant's part is learnt."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lmexp.contracts import Dataset, Tokenizer
from lmexp.data.cache import files_digest
from lmexp.data.chat.conversations import ChatRow, read_row
from lmexp.data.chat.templated import ROWS_VERSION, WARNINGS, Encoded, TemplatedSource, notes_on, records_of, tokenized
from lmexp.data.io.record import Record
from lmexp.data.lengths import SizedRows
from lmexp.data.packing import StoredSequences, sequence_dataset
from lmexp.data.prompts import PromptEncoder
from lmexp.errors import UserError

STATISTICS = [name for name in WARNINGS if name not in ("dropped_equal", "without_template")]


@dataclass(kw_only=True)
class Chat(SizedRows, TemplatedSource):
    """Rows in the `messages`, ShareGPT, Alpaca or prompt-and-completion format."""

    pack: bool = True
    isolate_documents: bool = True
    overlong: Literal["drop", "truncate"] = "drop"
    reply_column: str | None = None

    def load(self, tokenizer: Tokenizer) -> Dataset:
        if self.pack and not self.isolate_documents:
            raise UserError("Packed conversations must not see each other: set data.isolate_documents=true.")
        files = self.find_splits()
        every = files.train + files.validation
        key = "chat", self.reply_column, self.ignored
        texts = (json.dumps(self._read(each)[:2], ensure_ascii=False, default=str) for each in records_of(every))
        tokenizer = self.with_template(tokenizer, (key, ROWS_VERSION, files_digest(every)), texts, files.warnings)
        parts = filter(None, (files.train, files.validation))
        stores = [StoredSequences(tokenized(part, tokenizer, key, self._encoded)) for part in parts]
        lengths = np.concatenate([store.lengths for store in stores])
        answered = np.concatenate([store.lengths[store.first_targets < store.lengths] for store in stores])
        seq_len = self.row_length(answered if self.seq_len == "auto" else lengths, self.overlong == "truncate")
        counts = Counter[str]()
        keys = ("data.path", "data.val_path")
        chosen = [(store, self._choose(store, key, seq_len, counts)) for store, key in zip(stores, keys, strict=False)]
        quantiles = np.quantile(lengths, [0, 0.5, 0.9, 0.99, 1], method="higher").tolist()
        statistics = {
            "conversations": len(lengths),
            "length_quantiles": dict(zip(("min", "50%", "90%", "99%", "max"), quantiles, strict=True)),
            **{name: counts[name] for name in ("dropped_too_long", "truncated", *STATISTICS)},
        }
        warnings = [
            *self.overlong_note("Conversations dropped for being over", answered, counts["dropped_too_long"], seq_len),
            *self.overlong_note("Conversations cut to", answered, counts["truncated"], seq_len),
            *notes_on("Conversations", counts),
        ]
        dataset = sequence_dataset(
            chosen,
            self.val_fraction,
            tokenizer,
            self,
            seq_len=seq_len,
            limit=seq_len,
            pack=self.pack,
            statistics=statistics,
            warnings=warnings,
        )
        return files.noted_in(dataset)

    def _choose(self, store: StoredSequences, key: str, seq_len: int, counts: Counter[str]) -> np.ndarray:
        has_reply, too_long = store.first_targets < store.lengths, store.lengths > seq_len
        kept = store.learnable(seq_len) & (~too_long | (self.overlong == "truncate"))
        if not has_reply.any():
            raise UserError(f"{key} leaves nothing to learn: no conversation has a reply by the assistant.")
        if not kept.any():
            lengths = store.lengths[has_reply]
            what = f"{key} leaves nothing to learn: every conversation is over"
            raise UserError(*self.overlong_note(what, lengths, len(lengths), seq_len))
        counts.update(
            dropped_too_long=int((has_reply & ~kept).sum()),
            truncated=int((kept & too_long).sum()),
            dropped_without_reply=int((~has_reply).sum()),
            **store.summary["counts"],
        )
        return np.flatnonzero(kept)

    def _read(self, record: Record) -> ChatRow:
        return read_row(record, self.reply_column, self.ignored)

    def _encoded(self, record: Record, encoder: PromptEncoder) -> Encoded:
        if not (row := self._read(record)).wanted:
            return [], Counter(dropped_by_label=1)
        ids, loss_mask, losses = encoder.chat().row(row)
        return [(ids, loss_mask)], losses
