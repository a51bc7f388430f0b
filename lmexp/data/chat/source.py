"""`data=chat`: conversations, of which only the assistant's part is learnt."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lmexp.contracts import Dataset, Tokenizer
from lmexp.data.cache import cached, files_digest
from lmexp.data.chat.conversations import ChatRow, read_row
from lmexp.data.chat.masking import ChatEncoder, TokenizedChat
from lmexp.data.chat.templated import TemplatedSource, records_of
from lmexp.data.io.record import Record
from lmexp.data.lengths import SizedRows, share
from lmexp.data.packing import StoredSequences, sequence_dataset, write_sequences
from lmexp.data.sources.base import no_data
from lmexp.data.tokenizers.encoding import in_parallel
from lmexp.data.tokenizers.vocabulary import Vocabulary
from lmexp.errors import UserError

ROWS_VERSION = 2  # raised when the same files come to give other rows, so that no older cache serves them
WARNINGS = {
    "dropped_without_reply": "Conversations dropped for having no reply to learn: {share}.",
    "dropped_by_label": "Conversations dropped for a label or weight that is false: {share}.",
    "replies_without_reasoning": "Replies whose reasoning the template drops, as many do in earlier turns: {count:,}.",
    "replies_without_text": "Replies whose text the template drops or alters, as some do beside a call: {count:,}.",
    "rendered_in_part": "Conversations whose tools or messages the template leaves out in part: {share}.",
}


@dataclass(kw_only=True)
class Chat(SizedRows, TemplatedSource):
    """Rows in the `messages`, ShareGPT, Alpaca or prompt-and-completion format."""

    pack: bool = True
    isolate_documents: bool = True
    overlong: Literal["drop", "truncate"] = "drop"
    reply_column: str | None = None
    ignore_fields: list[str] | None = None

    def load(self, tokenizer: Tokenizer) -> Dataset:
        if self.pack and not self.isolate_documents:
            raise UserError("Packed conversations must not see each other: set data.isolate_documents=true.")
        files = self.find_splits()
        every = files.train + files.validation
        texts = (
            json.dumps(self._read(each).conversation, ensure_ascii=False, default=str) for each in records_of(every)
        )
        tokenizer = self.with_template(tokenizer, self._cache_key(every), texts, files.warnings)
        stores = [self._tokenized(part, tokenizer) for part in (files.train, files.validation) if part]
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
            **{name: counts[name] for name in ("dropped_too_long", "truncated", *WARNINGS)},
        }
        warnings = [
            *self.overlong_note("Conversations dropped for being over", answered, counts["dropped_too_long"], seq_len),
            *self.overlong_note("Conversations cut to", answered, counts["truncated"], seq_len),
            *(
                text.format(count=counts[name], share=share(counts[name], len(lengths) + counts["dropped_by_label"]))
                for name, text in WARNINGS.items()
                if counts[name]
            ),
        ]
        if unused := sum((Counter(store.summary["unused_fields"]) for store in stores), Counter[str]()):
            listed = ", ".join(f"{name!r:.40} ({count:,})" for name, count in unused.most_common(20))
            warnings.append(f"Fields that nothing uses: {listed}. To silence this, list them in data.ignore_fields.")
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
        return read_row(record, self.reply_column, [name.strip().lower() for name in self.ignore_fields or ()])

    def _cache_key(self, files: Sequence[str]) -> tuple[Any, ...]:
        return "chat", ROWS_VERSION, files_digest(files), self.reply_column, self.ignore_fields

    def _tokenized(self, files: Sequence[str], tokenizer: Vocabulary) -> StoredSequences:
        def build(folder: Path) -> dict[str, Any]:
            encoder, counts, unused = ChatEncoder(tokenizer), Counter[str](), Counter[str]()

            def encode(record: Record) -> tuple[TokenizedChat | None, list[str]]:
                conversation, wanted, unused_columns = self._read(record)
                try:
                    return encoder.conversation(conversation) if wanted else None, unused_columns
                except UserError as error:
                    raise record.error(str(error)) from error

            def sequences() -> Iterator[tuple[np.ndarray, np.ndarray]]:
                kept = False
                for _, (chat, unused_columns) in in_parallel(encode, records_of(files)):
                    counts["dropped_by_label"] += chat is None
                    if chat:
                        kept = True
                        counts.update(chat.losses)
                        unused.update(chat.unused_fields + Counter(unused_columns))
                        yield chat.ids, chat.loss_mask
                if not kept:
                    cause = f"{files[0]} leaves nothing to learn: every row has a label or weight that is false."
                    raise UserError(cause) if counts else no_data(files)

            return write_sequences(sequences(), folder) | {"counts": counts, "unused_fields": unused}

        rendering = tokenizer.chat_template, tokenizer.named_tokens, tokenizer.tokens_in_text
        return StoredSequences(cached((self._cache_key(files), tokenizer.fingerprint, rendering), build))
