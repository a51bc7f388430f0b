"""From a data source to batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import xxhash

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, device


IGNORED = -100
"""The target of a position that adds nothing to the loss."""


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, so that no generator's state needs saving."""
    return xxhash.xxh64_intdigest(repr(parts).encode()) >> 1


class Row(NamedTuple):
    """One sequence, as three int64 arrays of equal length."""

    input_ids: np.ndarray
    targets: np.ndarray  # already shifted
    positions: np.ndarray  # a return to 0 starts a document that cannot see the ones before it
    tokens: int  # length without the padding at the end


@dataclass(frozen=True)
class Batch:
    """Rows stacked into `[rows, length]` tensors."""

    input_ids: Tensor
    targets: Tensor
    positions: Tensor | None  # None when every row is one document, which needs no attention mask
    tokens: int
    rows: Sequence[Row] = ()  # as the data source gave them
    usual_len: int | None = None  # to which a micro-batch is cut, if it has only padding beyond
    host_targets: Tensor | None = None  # as `to` found them, to be counted without a wait for the device

    def to(self, where: device) -> Batch:
        positions = None if self.positions is None else self.positions.to(where, non_blocking=True)
        input_ids, targets = (ids.to(where, non_blocking=True) for ids in (self.input_ids, self.targets))
        on_host = self.targets if self.targets.is_cpu else self.host_targets
        return Batch(input_ids, targets, positions, self.tokens, self.rows, self.usual_len, on_host)

    def split(self, size: int) -> list[Batch]:
        """Micro-batches of `size` rows. Tokens are counted for the whole step, so theirs are left at 0."""

        def part(rows: slice) -> Batch:
            is_usual = self.usual_len and all(row.tokens <= self.usual_len for row in self.rows[rows])
            index = rows, slice(self.usual_len if is_usual else None)
            positions = None if self.positions is None else self.positions[index].contiguous()
            input_ids, targets = (ids[index].contiguous() for ids in (self.input_ids, self.targets))
            on_host = None if self.host_targets is None else self.host_targets[index]
            return Batch(input_ids, targets, positions, 0, self.rows[rows], host_targets=on_host)

        return [part(slice(start, start + size)) for start in range(0, len(self.input_ids), size)]


class Share(NamedTuple):
    """A rank's part of each step: rows `first`, `first + stride`, and so on."""

    first: int = 0
    stride: int = 1


@dataclass(frozen=True)
class Cursor:
    """How far training has read. Only a stream needs more than the row count."""

    rows: int = 0
    # JSON values by logical shard. A rank reports the shards that it reads; a checkpoint holds the union.
    shards: dict[str, Any] = field(default_factory=dict)


class Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, also after saving and loading."""

    @property
    def start_id(self) -> int | None:
        """The token that the model expects before a text, if it expects one."""

    @property
    def separator_id(self) -> int | None:
        """The token between documents."""

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end a generated text."""

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Ids of plain text: no special token is added, and one that is spelled out stays text."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def byte_lengths(self) -> np.ndarray:
        """The UTF-8 bytes that each id stands for; 0 for a special token."""

    def save(self, folder: Path) -> None:
        """Write files that `lmexp.data.load_tokenizer` and transformers both read."""


@runtime_checkable
class RowStream(Protocol):
    """Training rows that have no index, such as a streamed corpus or a weighted mix."""

    def read(self, cursor: Cursor, batch_size: int, share: Share, seed: int) -> Iterator[tuple[list[Row], Cursor]]:
        """For each step after `cursor`, without end: this share's rows, and the cursor after the step."""


@runtime_checkable
class Phased(Protocol):
    """A stream that changes at certain steps, as a mix's weights may."""

    @property
    def phase_ends(self) -> Sequence[int]: ...

    def at_step(self, step: int) -> RowStream:
        """It goes on from any cursor of the phase before."""


@dataclass(frozen=True)
class Dataset:
    """A data source, tokenized. Rows are padded to `seq_len`, by the loader if not before."""

    train: Sequence[Row] | RowStream
    validation: Sequence[Row]
    tokenizer: Tokenizer  # a source may complete the one it is given, with an alphabet or chat tokens
    seq_len: int
    isolated: bool  # whether positions may restart inside a row
    largest_id: int
    fingerprints: dict[str, str]  # of the "train" and "validation" contents, whatever their path
    rows_per_epoch: int | None = None  # None for a stream
    tokens_per_epoch: int | None = None
    statistics: dict[str, Any] = field(default_factory=dict)  # JSON values: documents, rows dropped, ...
    warnings: tuple[str, ...] = ()  # shown before training, such as what was dropped
    kind: str | None = "text"  # "preference", "labelled" and "prompts" need their objective. None if unread
    chat: bool = False  # whether it has rows under the chat template
    usual_len: int | None = None  # where only the rows of a few outliers have more tokens
    validates_apart: bool = False  # whether validation has files of its own, and is not the end of the training data
    sources: dict[str, Dataset] = field(default_factory=dict)  # of a mix
    refusals: tuple[str, ...] = ()  # why no new run may start on it

    @property
    def validates_on(self) -> str:
        """Like the fingerprint of "validation", but without a mix's sources that only train."""
        parts = [source.validates_on for source in self.sources.values() if len(source.validation)]
        return " ".join(parts) or self.fingerprints.get("validation", "")


@runtime_checkable
class DataSource(Protocol):
    """The `data` node. If its rows are whole examples and not running text, its class sets `holds_examples`."""

    def load(self, tokenizer: Tokenizer) -> Dataset: ...
