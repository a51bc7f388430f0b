"""`data=chat`, and what it shares with pairs and prompts: a template, its tokens, and a count of what is left out."""

import itertools
import json
import re
import string
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from lmexp.contracts import Dataset, Tokenizer
from lmexp.data.cache import Entry, cached
from lmexp.data.chat.conversations import ChatRow, read_row
from lmexp.data.chat.encoding import PromptEncoder
from lmexp.data.chat.rendering import UNUSED
from lmexp.data.io.readers import read_text
from lmexp.data.io.reading import DROPPED, Reading
from lmexp.data.io.record import Record
from lmexp.data.packing import SizedRows, StoredSequences, sequence_dataset, write_sequences
from lmexp.data.rows import Examples
from lmexp.data.sources.base import FileSource, Splits, Transformed, no_data, share, with_code
from lmexp.data.tokenizers.bpe import Sample
from lmexp.data.tokenizers.encoding import Workers
from lmexp.data.tokenizers.options import Bytes, fitted
from lmexp.data.tokenizers.vocabulary import Vocabulary
from lmexp.errors import UserError

SHIPPED_TEMPLATES = {path.stem: path for path in Path(__file__).parents[1].glob("chat/templates/*.jinja")}
ROWS_VERSION = 4  # raised when the same files come to give other rows, so that no older cache serves them
WARNINGS = {
    DROPPED: "{rows} that the transform has left out: {share}.",
    "dropped_without_reply": "{rows} dropped for having no reply to learn: {share}.",
    "dropped_by_label": "{rows} dropped for a label or weight that is false: {share}.",
    "dropped_equal": "{rows} dropped because their replies are equal: {share}.",
    "replies_without_reasoning": "Replies whose reasoning the template drops, as many do in earlier turns: {count:,}.",
    "replies_without_text": "Replies whose text the template drops or alters, as some do beside a call: {count:,}.",
    "rendered_in_part": "{rows} whose tools or messages the template leaves out in part: {share}.",
    "with_spelled_tokens": "{rows} in which a message spells a special token, which stays text: {share}.",
    "without_template": "{rows} that are strings, used as they are: {share}. data.chat=true applies the template.",
}

Document = tuple[np.ndarray, np.ndarray]  # ids, and the loss mask
Encoded = tuple[list[Document], Counter[str]]  # a record's documents, none if it is dropped, and what it lost
STATISTICS = [name for name in WARNINGS if name not in (DROPPED, "dropped_equal", "without_template")]


@dataclass(kw_only=True)
class TemplatedSource(Transformed, FileSource):
    template: str = "auto"
    special_tokens: list[str] | None = None
    ignore_fields: list[str] | None = None

    holds_examples = True  # and not running text, whose rows begin anywhere

    def load(self, tokenizer: Tokenizer) -> Dataset:
        files = self.find_splits()
        readings = self.readings(files.train, files.validation, self.val_fraction)
        if files.validation or len(readings) == 1:
            return files.noted_in(with_code(self.read(tokenizer, readings, files), readings[0]))
        # The cut comes first, so that the same examples validate whatever the transform does to the others.
        numbered = readings[1]._replace(stop=sys.maxsize)  # an older cache of the same files has no record's number
        whole = self.read(tokenizer, [numbered], files._replace(warnings=[]))
        cut = cast(Examples, whole.validation).first_record()
        if not cut:
            raise UserError("The data is too small to train on. Add more, or set data.val_fraction=0.")
        dataset = self.read(tokenizer, [readings[0]._replace(stop=cut), readings[1]._replace(start=cut)], files)
        before, after = (
            [ids.tobytes() for ids in cast(Examples, each.validation).examples()] for each in (whole, dataset)
        )
        if before == after:  # not if the transform has turned strings into chats, which validation then follows
            validation = whole.fingerprints["validation"]
            dataset = replace(dataset, fingerprints=dataset.fingerprints | {"validation": validation})
        return files.noted_in(with_code(dataset, readings[0]))

    def training_text(self, chars: int) -> Sample:
        """The examples as the model will see them, less the special tokens."""
        dataset = replace(cast(Any, self), seq_len=None).load(Bytes())
        if dataset.validation and not dataset.validates_apart and vars(self).get("hold_out_first") is False:
            raise UserError("A BPE is trained after validation is held out: set data.hold_out_first=true.")
        texts = (bytes(ids[ids < 256].tolist()).decode() for ids in dataset.train.examples())
        return dataset.fingerprints["train"], texts

    def read(self, tokenizer: Tokenizer, readings: list[Reading], files: Splits) -> Dataset:
        """The first of the `readings` trains. The second validates or, if there is none, the end of the first."""
        raise NotImplementedError

    @property
    def ignored(self) -> list[str]:
        return [name.strip().lower() for name in self.ignore_fields or ()]

    def for_strings(self, tokenizer: Tokenizer, key: Any, texts: Iterable[str], warnings: list[str]) -> Tokenizer:
        """No template is applied to them, but they may spell the tokens of one that the config names."""
        if self.template != "auto" or self.special_tokens:
            return self.with_template(tokenizer, key, texts, warnings)
        return fitted(tokenizer, key, texts)

    def with_template(self, tokenizer: Tokenizer, key: Any, texts: Iterable[str], warnings: list[str]) -> Vocabulary:
        """Changes nothing in a tokenizer that it has returned before, as on resume. `texts` are for an alphabet."""
        if not isinstance(tokenizer, Vocabulary):
            raise UserError("Conversations need tokenizer=bytes, chars, bpe or a Hugging Face tokenizer.")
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


def tokenized(reading: Reading, tokenizer: Any, key: Any, encode: Callable[[Record, PromptEncoder], Encoded]) -> Entry:
    """The records' documents in the cache. `key` has whatever else `encode` depends on."""

    def build(folder: Path) -> dict[str, Any]:
        encoder, counts, files, numbers = PromptEncoder(tokenizer), Counter[str](), reading.files, []

        def encoded(numbered: tuple[int, Record]) -> Encoded:
            with numbered[1].named_in_errors():
                return encode(numbered[1], encoder)

        def sequences(workers: Workers) -> Iterator[Document]:
            for (number, _), future in workers.ahead(encoded, reading.numbered(counts)):
                documents, losses = future.result()
                counts.update(losses, rows=1, kept=bool(documents))
                numbers.extend([number] * bool(documents))
                yield from documents
            if not counts["rows"]:
                raise reading.drops_all() if counts[DROPPED] else no_data(files)
            counts["rows"] += counts[DROPPED]
            np.array(numbers, np.int64).tofile(folder / "records")
            if not counts["kept"]:
                causes = {"dropped_by_label": "a label or weight that is false", "dropped_equal": "equal replies"}
                cause = " or ".join(text for name, text in causes.items() if counts[name])
                raise UserError(f"{files[0]} leaves nothing to learn: every row has {cause}.")

        with Workers() as workers:
            return write_sequences(sequences(workers), folder) | {"counts": counts}

    rendering = [getattr(tokenizer, name, None) for name in ("chat_template", "named_tokens", "tokens_in_text")]
    return cached((key, ROWS_VERSION, reading.digest, tokenizer.fingerprint, rendering), build)


def notes_on(
    rows: str, counts: Counter[str], advice: str = " To silence this, list them in data.ignore_fields."
) -> list[str]:
    """The warnings for what these `rows`, such as "Pairs", have lost."""
    notes = [
        text.format(rows=rows, count=counts[name], share=share(counts[name], counts["rows"]))
        for name, text in WARNINGS.items()
        if counts[name]
    ]
    fields = [(name.removeprefix(UNUSED), count) for name, count in counts.most_common() if name.startswith(UNUSED)]
    if listed := ", ".join(f"{name!r:.60} ({count:,})" for name, count in fields[:20]):
        notes.append(f"Fields that nothing uses: {listed}.{advice}")
    return notes


def _special_tokens_in(template: str) -> list[str]:
    """Those that look like `<|this|>`. Templates also spell a role's token as `'<|' + role + '|>'`."""
    spelled = re.findall(r"<\|[\w.:/-]+\|>", template)
    if re.search(r"<\|[^|]*\brole\b[^|]*\|>", template):
        spelled += ["<|system|>", "<|user|>", "<|assistant|>"]
    return spelled


@dataclass(kw_only=True)
class Chat(SizedRows, TemplatedSource):
    """Rows in the `messages`, ShareGPT, Alpaca or prompt-and-completion format."""

    pack: bool = True
    isolate_documents: bool = True
    overlong: Literal["drop", "truncate"] = "drop"
    reply_column: str | None = None

    def read(self, tokenizer: Tokenizer, readings: list[Reading], files: Splits) -> Dataset:
        if self.pack and not self.isolate_documents:
            raise UserError("Packed conversations must not see each other: set data.isolate_documents=true.")
        every = (record for each in readings for record in each.records())
        key, contents = ("chat", self.reply_column, self.ignored), [each.digest for each in readings]
        texts = (json.dumps(self._read(each)[:2], ensure_ascii=False, default=str) for each in every)
        tokenizer = self.with_template(tokenizer, (key, ROWS_VERSION, contents), texts, files.warnings)
        stores = [StoredSequences(tokenized(each, tokenizer, key, self._encoded)) for each in readings]
        lengths = np.concatenate([store.lengths for store in stores])
        answered = np.concatenate([store.lengths[store.first_targets < store.lengths] for store in stores])
        seq_len = self.row_length(answered if self.seq_len == "auto" else lengths, self.overlong == "truncate")
        counts = Counter[str]()
        keys = ("data.path", "data.val_path")
        kept = [self._choose(store, key, seq_len, counts) for store, key in zip(stores, keys, strict=False)]
        quantiles = np.quantile(lengths, [0, 0.5, 0.9, 0.99, 1], method="higher").tolist()
        statistics = {
            "conversations": len(lengths),
            "length_quantiles": dict(zip(("min", "50%", "90%", "99%", "max"), quantiles, strict=True)),
            **{name: counts[name] for name in ("dropped_too_long", "truncated", *STATISTICS)},
        }
        for what, name in (("dropped for being over", "dropped_too_long"), ("cut to", "truncated")):
            files.warnings.extend(self.overlong_note(f"Conversations {what}", answered, counts[name], seq_len))
        files.warnings.extend(notes_on("Conversations", counts))
        chosen = self.split_of(kept, len(lengths), self.val_fraction)
        return replace(sequence_dataset(stores, chosen, tokenizer, self, statistics, seq_len, self.pack), chat=True)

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
