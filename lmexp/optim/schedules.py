"""Schedules: pure functions from a step, counted from 1, to a factor on every learning rate."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

Fraction = Annotated[float, Field(ge=0, le=1)]
Steps = Annotated[int, Field(ge=0, le=10**12)]
Interval = Annotated[int, Field(gt=0, le=10**12)]

DEFAULT_WARMUP_FRACTION = 0.02


def half_cosine(progress: float) -> float:
    """From 1 at progress 0 to 0 at progress 1."""
    return (1 + math.cos(math.pi * progress)) / 2


SHAPES = {"linear": lambda progress: 1 - progress, "cosine": half_cosine}


@dataclass
class Constant:
    """A linear warm-up, then the peak rate."""

    total_steps: int
    warmup_steps: Steps | None = None
    warmup_fraction: Fraction | None = None

    def __call__(self, step: int) -> float:
        return step / self.warmup if step <= self.warmup else self._after_warmup(step)

    @property
    def warmup(self) -> int:
        if self.warmup_steps is not None:
            return self.warmup_steps
        fraction = DEFAULT_WARMUP_FRACTION if self.warmup_fraction is None else self.warmup_fraction
        return round(fraction * self.total_steps)

    def _after_warmup(self, step: int) -> float:
        return 1.0

    def _decay(self, step: int, after: int, shape: str, floor: float) -> float:
        if step <= after:
            return 1.0
        # The last step is at the floor, unless that is zero and would waste the update.
        end = self.total_steps + (floor == 0)
        progress = 1.0 if step >= end else (step - after) / (end - after)
        return floor + (1 - floor) * SHAPES[shape](progress)


@dataclass
class Cosine(Constant):
    floor: Fraction = 0.1

    def _after_warmup(self, step: int) -> float:
        return self._decay(step, self.warmup, "cosine", self.floor)


@dataclass
class Linear(Constant):
    floor: Fraction = 0.0

    def _after_warmup(self, step: int) -> float:
        return self._decay(step, self.warmup, "linear", self.floor)


@dataclass
class WarmupStableDecay(Constant):
    """Flat after the warm-up, then decaying over the last `decay_fraction` of the run."""

    decay_fraction: Fraction = 0.4
    decay: Literal["linear", "cosine"] = "linear"
    floor: Fraction = 0.0

    def _after_warmup(self, step: int) -> float:
        last_flat_step = self.total_steps - round(self.decay_fraction * self.total_steps)
        return self._decay(step, max(self.warmup, last_flat_step), self.decay, self.floor)
