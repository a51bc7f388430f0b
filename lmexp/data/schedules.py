"""What changes with the step: the batch size, and a mix's weights."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lmexp.errors import UserError

ROUNDING = 1e-9  # so that a length of a whole number of steps does not gain one

Stages = Sequence[Mapping[str, Any]]
"""Each holds through its step `until`."""


def check_stages(stages: Stages, key: str) -> None:
    ends = [stage["until"] for stage in stages]
    if any(later <= earlier for earlier, later in itertools.pairwise(ends)):
        raise UserError(f"The `until` steps of {key} are {ends}: each must be later than the one before.")


def value_at(stages: Stages, step: int, key: str, afterwards: Any) -> Any:
    return next((stage[key] for stage in stages if step <= stage["until"]), afterwards)


@dataclass(frozen=True)
class BatchSizes:
    """`train.batch_size` and `train.batch_ramp`. Steps count from 1."""

    final: int
    ramp: Stages = ()

    def __post_init__(self) -> None:
        check_stages(self.ramp, "train.batch_ramp")

    @classmethod
    def of(cls, train: Mapping[str, Any]) -> "BatchSizes":
        return cls(train["batch_size"], train["batch_ramp"])

    def at(self, step: int) -> int:
        return value_at(self.ramp, step, "batch_size", self.final)

    def rows_through(self, step: int) -> int:
        ends = [0, *(stage["until"] for stage in self.ramp if stage["until"] < step), step]
        return sum((end - start) * self.at(end) for start, end in itertools.pairwise(ends))

    def steps_for(self, rows: float) -> int:
        """The fewest that read as many."""
        start = max((stage["until"] for stage in self.ramp if self.rows_through(stage["until"]) < rows), default=0)
        return start + math.ceil((rows - self.rows_through(start)) / self.at(start + 1) - ROUNDING)
