"""The finished runs that a verdict rests on, wherever they come from."""

import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lmexp.compare.settings import grouped
from lmexp.compare.trials import BLOW_UP
from lmexp.console import abbreviate
from lmexp.scaling.tuning import Tuning
from lmexp.store.metrics import HIGHER_IS_BETTER

LOGARITHMIC_FROM = 1e-3


class Point(NamedTuple):
    variant: str
    parameters: float
    tokens: float
    loss: float  # or whichever metric is judged
    flops: float
    seed: Hashable = None
    size: Hashable = None  # the same for the models of two variants that are to be compared
    seconds: float | None = None  # only their ratios matter


@dataclass
class Results:
    points: list[Point]
    metric: str = "loss"
    warnings: list[str] = field(default_factory=list)
    # A ladder also knows these.
    names: list[str] = field(default_factory=list)  # also of variants that have no points yet
    tunings: dict[tuple[str, Hashable], Tuning] = field(default_factory=dict)  # by variant and size
    timing_noise: dict[tuple[str, Hashable], float] = field(default_factory=dict)  # the variance of log seconds
    withheld: dict[str, str] = field(default_factory=dict)  # why a variant can have no verdict
    unstable: set[str] = field(default_factory=set)  # variants that diverged under some seed
    notes: list[str] = field(default_factory=list)
    is_ladder: bool = False
    is_sequential: bool = False  # seeds were added until the answer was clear

    @cached_property
    def has_seeds(self) -> bool:
        return any(point.seed is not None for point in self.points)

    @cached_property
    def by_variant(self) -> dict[str, list[Point]]:
        return {name: [] for name in self.names} | grouped(self.points, lambda point: point.variant)

    @property
    def baseline(self) -> str:
        """Unless the user names another: the variant of that name, or else the first."""
        return next((name for name in self.by_variant if name.lower() == "baseline"), next(iter(self.by_variant)))

    def without_blow_ups(self) -> "Results":
        """A run can diverge to a finite loss. It is then far worse than a shorter run of its size."""
        if len(self.by_variant) < 2 or HIGHER_IS_BETTER.search(self.metric):
            return self
        sound = set[Point]()
        for points in grouped(self.points, lambda each: (each.variant, each.parameters)).values():
            usual = math.inf  # the lowest median of this length and the shorter ones
            for _, group in groupby(sorted(points, key=lambda each: each.tokens), lambda each: f"{each.tokens:.2g}"):
                losses = {each: badness(each.loss, self.metric) for each in group}
                usual = min(usual, statistics.median_low(losses.values()))
                sound.update(each for each, loss in losses.items() if loss < usual + BLOW_UP)
        lost = {each.variant: each for each in self.points if each not in sound}
        warnings = [
            f"Left out the runs of {name} that diverged, such as one of {abbreviate(each.parameters)} parameters and "
            f"{abbreviate(each.tokens)} tokens, at a loss of {each.loss:.3g}."
            for name, each in lost.items()
        ]
        points, unstable = [each for each in self.points if each in sound], self.unstable | lost.keys()
        names = [*self.by_variant]  # also those that have lost all their points
        return replace(self, points=points, warnings=self.warnings + warnings, names=names, unstable=unstable)


def passes_warning(passes: float) -> list[str]:
    return [f"The longest run reads its data {passes:.3g} times, which favours whatever overfits less."] * (passes > 1)


def pooled(groups: Sequence[np.ndarray]) -> tuple[float, int]:
    """The variance within them, and its degrees of freedom."""
    degrees = sum(len(each) - 1 for each in groups)
    return sum(each.var() * len(each) for each in groups) / max(degrees, 1), degrees


def badness(value: float | None, metric: str) -> float:
    """For a loss, its logarithm but for a constant. Unlike a logarithm it takes any score, and lower is better."""
    return math.inf if value is None else _sign(metric) * math.asinh(value / LOGARITHMIC_FROM)


def value_of(badness: float, metric: str) -> float:
    return math.sinh(_sign(metric) * badness) * LOGARITHMIC_FROM


def _sign(metric: str) -> int:
    return -1 if HIGHER_IS_BETTER.search(metric) else 1
