"""At one size: how much more the baseline must spend than a variant to reach the same loss, seed by seed."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from lmexp.scaling.results import Point, badness

MOST_LENGTHS = 3  # the longest ones. Shorter runs are still on the curve's first plateau
SAME_LENGTH = 0.05  # padding makes the tokens of one length differ from seed to seed
SHORTEST, LONGEST = 0, -1


class Curve:
    """One variant's runs of one size, in logarithms, with a row for each seed and a column for each length."""

    def __init__(self, points: Sequence[Point], metric: str, cost: str) -> None:
        self.parameters = points[0].parameters
        tokens = np.unique([point.tokens for point in points])
        starts = tokens[np.diff(np.log(tokens), prepend=-np.inf) > SAME_LENGTH][-MOST_LENGTHS:]
        self.tokens = np.log(starts)
        cells: dict[Hashable, list[list]] = defaultdict(lambda: [[] for _ in starts])
        for point in points:
            if point.tokens >= starts[0]:
                length = np.searchsorted(starts, point.tokens, side="right") - 1
                cells[point.seed][length].append((badness(point.loss, metric), np.log(getattr(point, cost))))
        self.by_seed = {
            seed: np.array([np.mean(repeats or [(np.nan, np.nan)], axis=0) for repeats in lengths])
            for seed, lengths in cells.items()
            if lengths[LONGEST]
        }

    def keep(self, seeds: Sequence[Hashable]) -> None:
        table = np.array([self.by_seed[seed] for seed in seeds])
        known = ~np.isnan(table[..., 0]).all(axis=0)
        table, self.tokens = table[:, known], self.tokens[known]
        if len(self.tokens) > 2 and np.nanmean(table[:, 0, 0] - table[:, 1, 0]) <= 0:  # still on the plateau
            table, self.tokens = table[:, 1:], self.tokens[1:]
        self.losses, self.costs = table[..., 0], table[..., 1]
        # Some seeds have only the longest length, so the others give the curve's shape and all give its place.
        self.loss, self.cost = (table[:, LONGEST].mean(axis=0) + np.nanmean(table - table[:, [LONGEST]], axis=0)).T

    def cost_to_reach(self, loss: float) -> tuple[float, float]:
        """Along a smooth curve, and along straight lines. Neither goes beyond the runs."""
        from scipy.interpolate import PchipInterpolator

        loss = np.clip(loss, self.loss[LONGEST], self.loss[SHORTEST])
        rising = self.loss[::-1], self.cost[::-1]
        return float(PchipInterpolator(*rising)(loss)), float(np.interp(loss, *rising))


class Reading(NamedTuple):
    """The logarithm of a multiplier."""

    value: float
    deviations: np.ndarray  # of each seed's own value from it; NaN where the seed lacks a run
    doubt: float  # the variance from interpolating, which more seeds would not remove
    slope: float  # how fast the loss falls there, with the logarithm of the cost
    loss: float = 0  # at which it was read
    lead: float = 0  # the part of the value that is owed to a lower loss, and not to a lower cost
    bound: int = 0  # 1 if the truth is at least this, and -1 if at most


def pair_up(baseline: Curve, variant: Curve) -> None:
    """By seed. Runs with no seed in common are independent, so any pairing of them is fair."""
    shared = [seed for seed in baseline.by_seed if seed in variant.by_seed]
    count = min(len(baseline.by_seed), len(variant.by_seed))
    for curve in (baseline, variant):
        curve.keep(shared or list(curve.by_seed)[:count])


def read_off(baseline: Curve, variant: Curve, end: int) -> Reading | None:
    """At the lowest loss that both have reached, or at the highest. None if the curve to be read does not fall."""
    gap = baseline.loss[end] - variant.loss[end]
    # One curve ends at that loss, and the other passes through it.
    side = 1 if (gap > 0) == (end == LONGEST) else -1
    ending, passing = (baseline, variant)[::side]
    if len(passing.loss) < 2 or (np.diff(passing.loss) >= 0).any():
        return None
    loss, stretch = ending.loss[end], [-2, -1] if end == LONGEST else [0, 1]
    cost, along_lines = passing.cost_to_reach(loss)
    is_beyond = not passing.loss[LONGEST] <= loss <= passing.loss[SHORTEST]
    distance = abs(cost - passing.cost[end])
    falls = -np.diff(passing.losses[:, stretch])[:, 0]
    fall, falls = -np.diff(passing.loss[stretch])[0], falls[~np.isnan(falls)]
    slope = min(fall / np.diff(passing.cost[stretch])[0], abs(gap) / distance if distance > 1e-9 else np.inf)
    gaps, savings = baseline.losses[:, end] - variant.losses[:, end], baseline.costs[:, end] - variant.costs[:, end]
    if np.isnan(own := gaps / slope + savings).all():
        return None
    slope_variance = falls.var(ddof=1) / len(falls) / fall**2 if len(falls) > 1 else 0
    doubt = ((cost - along_lines) / 2) ** 2 + distance**2 * slope_variance
    value = side * (ending.cost[end] - cost)
    return Reading(
        value, own - np.nanmean(own), doubt, slope, loss, np.sign(gap) * distance, int(np.sign(gap)) * is_beyond
    )
