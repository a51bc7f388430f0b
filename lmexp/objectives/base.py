"""What training minimises. There is one kind of objective, and `token_losses` is a short way to write one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lmexp.contracts import (
    IGNORED,
    Batch,
    Cursor,
    Dataset,
    Generator,
    Logits,
    Metrics,
    Row,
    Sampling,
    SavedState,
    Scorer,
    Strategy,
    Teacher,
    derive_seed,
)
from lmexp.data import collate
from lmexp.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

Steps = Iterator[tuple[Batch, Cursor | None]]  # None where no more of the data has been read
STARTING_WEIGHTS = "<starting weights>"  # as a teacher: those that the objective began with


class ChangedRow(Row):
    given: Mapping[str, Any]


@dataclass
class Policy:
    """The model that is training, as an objective may use it."""

    strategy: Strategy
    score: Scorer
    dataset: Dataset
    seed: int
    leads: bool  # whether this is the rank that speaks
    starting_scorer: Callable[[], Scorer]  # of the weights that the objective began with. It may load a second model
    saved_precision: str | None = None  # of the run that saved the objective's state, if this run has another

    @property
    def teacher(self) -> Teacher:
        return self.strategy.teacher


class Objective:
    """Write `losses` or `token_losses`. Every rank makes the same calls, each with its share of the rows.

    If it is also an `nn.Module`, its parameters train.
    """

    data_kind = "text"
    metric = "val/loss"  # the default `run.metric`
    # Adam's default rate from trained weights: for an adapter, and for the whole model, where it falls with the width.
    adapter_rate, rate_times_width = 2e-4, 0.05
    is_cross_entropy = False  # whether `train/loss` is just that
    has_parameters = False  # set by lmexp: whether the model holds some for it
    has_moving_numbers = False  # set by lmexp: whether a schedule sets a plain number of it, and not a tensor
    dropout = True  # False trains without it
    has_reference = False  # whether it needs the weights that it began with, so that forks must keep them
    compares_rows = False  # whether `steps` runs the model on a step's rows together
    samples = 0  # the replies that `steps` samples for each row of the data
    updates = 1  # the steps that `steps` makes of each of the data's
    grading_version: int | None = None  # of a reward. A run resumes only under the one that it began with
    teacher: str | None = None  # a model to lay out like this one, and to offer as `Policy.teacher`
    policy: Policy  # from the first step on

    def takes(self, kind: str | None) -> bool:
        """Whether it can train on a `Dataset` of this kind."""
        return kind == self.data_kind

    def check(self, dataset: Dataset) -> None:
        """Refuse what cannot work, before launch."""

    def start(self, saved: SavedState | None) -> None:
        """Before this attempt's first step. `saved` holds a checkpoint's `state`."""

    def steps(self, steps: Steps, done: int) -> Steps:
        """The rows to train on after step `done`, from the data's. An error here saves the run."""
        if not self.overrides("change_row"):
            return steps
        return ((self._changed(batch, step), cursor) for step, (batch, cursor) in enumerate(steps, done + 1))

    def change_row(self, row: Row, rng: np.random.Generator) -> tuple[Row, Mapping[str, Any]]:
        """A row to train on in place of the data's, and numbers about it, which `losses` is given by name.

        `rng` depends on the seed, the step and the row's place in it.
        """
        return row, {}

    def count(self, batch: Batch) -> int:
        """Summed over the step, it divides what `losses` returns."""
        return int((batch.targets != IGNORED).sum())

    def inputs(self, batch: Batch) -> Mapping[str, Tensor]:
        """From a micro-batch in host memory, the other arguments of `losses`."""
        import torch

        rows = [row for row in batch.rows if isinstance(row, ChangedRow)]
        given = {
            name: torch.tensor(np.array([row.given[name] for row in rows])) for name in (rows[0].given if rows else ())
        }
        return {name: each.float() if each.is_floating_point() else each for name, each in given.items()}

    def losses(self, logits: Logits, *inputs: Any, **named: Any) -> Mapping[str, Tensor]:
        """Values that are summed. `loss` is minimised. Each is logged, under `train/` unless its name has a slash."""
        values = logits.map(self.component.token_losses) if self.has_parameters else self._sums(logits)
        return {name if name == "loss" else f"train/{name}": each for name, each in values.items()}

    def report(self) -> Mapping[str, Any]:
        """More to log of this step: text, or statistics from `lmexp.monitors`."""
        return {}

    def validate(self, rows: Sequence[Row], score: Scorer, generate: Generator) -> Metrics:
        """Beside `eval=loss`, on the same rows."""
        return {}

    def sample(
        self, logits_of: Callable[[Any], Tensor], prompt: list[int], sampling: Sampling, rng: np.random.Generator
    ) -> Sequence[int]:
        """A reply's ids, from a model that is not causal. `logits_of(ids)` is `[length, vocabulary]`."""
        raise NotImplementedError

    def state(self) -> Mapping[str, Tensor]:
        """For checkpoints. It is the same on every rank."""
        return {}

    @property
    def component(self) -> Any:
        """What the config has built."""
        return self

    def changed_alike(self, rows: Sequence[Row]) -> list[tuple[Row, Mapping[str, Any]]]:
        """For `validate`: `change_row` of each, with the same draws in every eval of every run."""
        return [self.change_row(_unpadded(row), np.random.default_rng(index)) for index, row in enumerate(rows)]

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Objective, method)

    def _sums(self, logits: Logits) -> Mapping[str, Tensor]:
        return logits.sums(self.component.token_losses)

    def _changed(self, batch: Batch, step: int) -> Batch:
        (first, stride), rows = self.policy.strategy.share, []
        for index, row in enumerate(batch.rows):
            rng = np.random.default_rng(derive_seed(self.policy.seed, "row", step, first + index * stride))
            changed, given = self.change_row(_unpadded(row), rng)
            rows.append(ChangedRow(*changed))
            rows[-1].given = given
        return collate(rows, isolated=batch.positions is not None, length=batch.input_ids.size(1))


class _PerToken(Objective):
    def __init__(self, component: Any) -> None:
        self._component = component

    @property
    def component(self) -> Any:
        return self._component


def _unpadded(row: Row) -> Row:
    """A copy, which may be changed in place."""
    ids, targets, positions = (np.array(each[: row.tokens]) for each in row[:3])
    return Row(ids, targets, positions, row.tokens)


def one_for_each(loss: Tensor, like: Tensor, method: str) -> Tensor:
    """A loss of another shape would be broadcast, or divided twice, and still look right."""
    if (shape := getattr(loss, "shape", None)) != like.shape:
        raise UserError(
            f"{method} returns {type(loss).__name__ if shape is None else f'the shape {list(shape)}'}, and must return "
            f"{list(like.shape)}: a loss for each {'token' if like.ndim > 1 else 'pair or reply'}. Take no mean or "
            "sum: lmexp adds them up, and divides by the step's count."
        )
    return loss


def as_objective(component: Any) -> Objective:
    """A class that has `token_losses` needs no base class."""
    objective = component if isinstance(component, Objective) else _PerToken(component)
    if not (objective.overrides("losses") or hasattr(component, "token_losses")):
        raise UserError(f"The objective {type(component).__name__} needs a method token_losses(logits, targets).")
    return objective
