"""The values and protocols through which lmexp's packages meet. Importing this does not load torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import xxhash

if TYPE_CHECKING:
    from torch import Tensor, device
    from torch.distributed import ProcessGroup

IGNORED = -100
"""The target of a position that adds nothing to the loss."""

Metrics = dict[str, float]


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, so that no generator's state needs saving."""
    return xxhash.xxh64_intdigest(repr(parts).encode()) >> 1


@runtime_checkable
class Resolving(Protocol):
    """A data source, tokenizer, model or layout that finds values for its own keys, such as a hub revision."""

    @property
    def resolved_config(self) -> Mapping[str, Any]:
        """Frozen with the run's config, so that a resume builds the same thing."""


@runtime_checkable
class NeedsPrecision(Protocol):
    """The class of an optimizer that works in only one `precision`, which `precision=auto` then takes."""

    precision: str


@runtime_checkable
class DeclaresElementwise(Protocol):
    """The class of an optimizer that says whether it updates each entry on its own, as ZeRO 1 to 3 need."""

    elementwise: bool


@runtime_checkable
class UpdatesInt8Weights(Protocol):
    """The class of an optimizer that rounds stochastically into a `QuantizedTensor`."""

    updates_int8_weights: bool


def resolved_config_of(component: object) -> Mapping[str, Any]:
    return component.resolved_config if isinstance(component, Resolving) else {}


# Data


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

    def to(self, where: device) -> Batch:
        positions = None if self.positions is None else self.positions.to(where, non_blocking=True)
        input_ids, targets = (ids.to(where, non_blocking=True) for ids in (self.input_ids, self.targets))
        return Batch(input_ids, targets, positions, self.tokens)

    def split(self, size: int) -> list[Batch]:
        """Micro-batches of `size` rows. Tokens are counted for the whole step, so theirs are left at 0."""
        parts = (slice(start, start + size) for start in range(0, len(self.input_ids), size))
        return [
            Batch(self.input_ids[rows], self.targets[rows], None if self.positions is None else self.positions[rows], 0)
            for rows in parts
        ]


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


@dataclass(frozen=True)
class Dataset:
    """A data source, tokenized. Every row has length `seq_len`."""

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


@runtime_checkable
class DataSource(Protocol):
    """The `data` node."""

    def load(self, tokenizer: Tokenizer) -> Dataset: ...


# Stored tensors


class Weights(Protocol):
    """Whole tensors by name, read one at a time so that nobody holds them all."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str) -> Tensor: ...


class SavedState(Weights, Protocol):
    """A checkpoint's entries. No method is a collective: each rank reads what it needs."""

    def read_like(self, templates: Mapping[str, Tensor]) -> dict[str, Any]:
        """The named entries: sharded and placed like the template if shaped like it, else as they were saved."""

    def under(self, prefix: str) -> SavedState:
        """The entries whose names start with `prefix`, without it."""


# Training


class StepResult(NamedTuple):
    """One optimizer step, summed over the ranks of a replica and equal on all of them."""

    loss_sum: float
    targets: int
    tokens: int
    grad_norm: float  # before clipping; the update is skipped when it is not finite
    backed_off: bool = False  # skipped only because fp16's loss scale was too high


class Strategy(Protocol):
    """A model and its optimizer, laid out over the ranks. Every rank makes the same calls.

    Names are those of the plain model, with a tied weight under its first name. A tensor is a DTensor where
    ranks hold parts of it, and a pipeline stage leaves out the other stages' tensors.
    """

    share: Share
    micro_batch_size: int
    replica: int
    peers: ProcessGroup | None  # the ranks that hold the same shards in each replica, if there are several
    bytes_per_step: int  # what this rank sends inside its replica

    def train_step(self, batch: Batch, step: int, lr_factor: float) -> StepResult:
        """Update on this rank's share of the step, which is given in host memory."""

    def score(self, batch: Batch) -> Tensor:
        """Summed loss per row, of any length. Of the ranks that share the rows, all but one return zeros."""

    def weights(self) -> dict[str, Tensor]:
        """The live, trainable weights that this rank holds, for replicas to synchronise in place."""

    def state(self) -> dict[str, Any]:
        """`model/<name>`, `optimizer/<name>/<key>` and, under fp16, `scaler/scale` and `scaler/good_steps`."""


Scorer = Callable[[Sequence[Row]], np.ndarray]
"""Each row's summed loss in nats, as float64. Every rank passes all the rows and gets all the scores."""


class Eval(Protocol):
    """An entry under `eval`. Its constructor opens its inputs, so that bad ones fail before step one."""

    def __call__(self, score: Scorer) -> Metrics: ...


class RunInfo(NamedTuple):
    """What a logger is told of its run."""

    id: str  # stays the same after a resume or a move
    name: str
    group: str | None  # the sweep
    folder: Path
    config: dict[str, Any]
    step: int  # training continues after this step; a crashed attempt may have logged later ones
    rewinds: int = 0  # how often the run has gone back to a checkpoint after a crash
    records: Iterable[Metrics] = ()  # those of `metrics.jsonl` up to `step`


class Logger(Protocol):
    """An entry under `logger`. Only rank 0 calls it."""

    def start(self, run: RunInfo) -> None: ...

    def log(self, record: Metrics) -> None:
        """One line of `metrics.jsonl`."""

    def finish(self, status: str) -> None:
        """`status` is that of `result.json`."""
