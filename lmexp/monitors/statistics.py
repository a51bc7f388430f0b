"""Statistics that can be taken of each shard of a tensor and then merged, and so do not depend on how it is cut."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

FINISHES: dict[str, Callable[[float, float], float]] = {
    "total": lambda first, _: first,
    "per target": lambda first, _: first,  # still to be divided by the step's targets
    "norm": lambda first, _: math.sqrt(first),
    "mean": lambda first, second: first / second if second else math.nan,
    "root of ratio": lambda first, second: math.sqrt(first / second) if second else math.nan,
    "maximum": lambda first, _: first,
    "minimum": lambda first, _: -first,
}
EXTREMES = ("maximum", "minimum")


class Statistic(NamedTuple):
    """Two sums, or an extreme. The functions below make one."""

    kind: str
    first: float
    second: float = 0.0

    @property
    def value(self) -> float:
        return FINISHES[self.kind](self.first, self.second)

    def shared_by(self, copies: float) -> Statistic:
        """The part of one of the ranks that hold the same values."""
        return self if self.kind in EXTREMES else Statistic(self.kind, self.first / copies, self.second / copies)

    def merged(self, other: Statistic) -> Statistic:
        if self.kind in EXTREMES:
            return self if math.isnan(self.first) or self.first >= other.first else other
        return Statistic(self.kind, self.first + other.first, self.second + other.second)


def merge(parts: Iterable[Mapping[str, Statistic]]) -> dict[str, Statistic]:
    merged: dict[str, Statistic] = {}
    for part in parts:
        for name, each in part.items():
            merged[name] = merged[name].merged(each) if name in merged else each
    return merged


def total(values: Tensor) -> Statistic:
    return Statistic("total", float(values.float().sum()))


def mean(values: Tensor) -> Statistic:
    return Statistic("mean", total(values).first, values.numel())


def norm(values: Tensor) -> Statistic:
    return Statistic("norm", float(values.float().square().sum()))


def rms(values: Tensor) -> Statistic:
    return Statistic("root of ratio", norm(values).first, values.numel())


def norm_ratio(values: Tensor, reference: Tensor) -> Statistic:
    return Statistic("root of ratio", norm(values).first, norm(reference).first)


def maximum(values: Tensor) -> Statistic:
    return Statistic("maximum", float(values.max()) if values.numel() else -math.inf)


def minimum(values: Tensor) -> Statistic:
    return Statistic("minimum", maximum(-values.float()).first)
