"""An objective that needs more than each token's logits: whole replies, another model, or samples of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lmexp.contracts import (
    IGNORED,
    Batch,
    Cursor,
    Dataset,
    Generator,
    Logits,
    Metrics,
    Row,
    SavedState,
    Scorer,
    Strategy,
)

if TYPE_CHECKING:
    from torch import Tensor

Steps = Iterator[tuple[Batch, Cursor]]


@dataclass
class Policy:
    """The model that is training, as an objective may use it."""

    strategy: Strategy
    score: Scorer
    dataset: Dataset
    seed: int
    leads: bool  # whether this is the rank that speaks
    starting_scorer: Callable[[], Scorer]  # of the weights that the objective began with. It may load a second model


class Objective:
    """Only `losses` is required. Every rank makes the same calls, each with its share of the rows."""

    data_kind = "text"
    metric = "val/loss"  # the default `run.metric`
    # Adam's default rate from trained weights: for an adapter, and for the whole model, where it falls with the width.
    adapter_rate, rate_times_width = 2e-4, 0.05
    dropout = True  # False trains without it
    has_reference = False  # whether it calls `Policy.starting_scorer`, so that forks must keep those weights
    samples = 0  # the replies that `steps` samples for each row of the data
    grading_version: int | None = None  # of a reward. A run resumes only under the one that it began with
    teacher: str | None = None  # a model to lay out like this one, and to offer as `Strategy.teacher`
    policy: Policy  # from the first step on

    def check(self, dataset: Dataset) -> None:
        """Refuse what cannot work, before launch."""

    def start(self, saved: SavedState | None) -> None:
        """Before this attempt's first step. `saved` holds a checkpoint's `state`."""

    def steps(self, steps: Steps, done: int) -> Steps:
        """The rows to train on after step `done`, from the data's. An error here saves the run."""
        return steps

    def count(self, batch: Batch) -> int:
        """Summed over the step, it divides what `losses` returns."""
        return int((batch.targets != IGNORED).sum())

    def inputs(self, batch: Batch) -> Mapping[str, Tensor]:
        """From a micro-batch in host memory, the other arguments of `losses`."""
        return {}

    def losses(self, logits: Logits, *inputs: Any, **named: Any) -> Mapping[str, Tensor]:
        """Values that are summed. `loss` is minimised. Each is logged, under `train/` unless its name has a slash."""
        raise NotImplementedError

    def report(self) -> Mapping[str, Any]:
        """More to log of this step: text, or statistics from `lmexp.monitors`."""
        return {}

    def validate(self, rows: Sequence[Row], score: Scorer, generate: Generator) -> Metrics:
        """Beside `eval=loss`, on the same rows."""
        return {}

    def state(self) -> Mapping[str, Tensor]:
        """For checkpoints. It is the same on every rank."""
        return {}
