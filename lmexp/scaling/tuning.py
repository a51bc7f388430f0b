"""Find a variant's best rate from a few tries, and say how much loss that may leave on the table.

A rate is given in doublings of the one that the user wrote, and a try's result as the logarithm of its loss.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

MOST_DOUBLINGS = 10
TIE, CLIFF = 0.005, 0.1  # a neighbour this close to the best may be worse by luck; one this far is no part of a bowl
FINEST = 1 / 4  # between two tries
SKEW = 0.2  # the bowl is lopsided, which moves its lowest point off the parabola's by about this share of the spacing
SHORT_RUN_OFFSET = 1.0  # a quarter of the length wants about this many doublings more


class Tuning(NamedTuple):
    doublings: float
    curvature: float  # the loss lies this much above its least, at one doubling from the best rate
    spacing: float  # of the tries
    miss: float  # the doublings by which it may be off, even if runs had no noise

    def regret(self, noise: float) -> float:
        """The loss above the least that is to be expected, if the tries had this much noise."""
        by_luck = noise and noise**2 / (8 * self.curvature * self.spacing**2 + noise)
        return by_luck + self.curvature * self.miss**2

    def short_run_variance(self, noise: float) -> float:
        """A shorter run lies on the bowl's side, where a small miss moves the loss far more."""
        return 4 * SHORT_RUN_OFFSET**2 * self.curvature * self.regret(noise)


def rates_to_try(tries: Mapping[float, float], start: float) -> list[float]:
    """None, once the best has a worse rate on either side that is neither a tie nor over a cliff."""
    if not tries:
        return [start - 1, start, start + 1]
    best, wanted = _best(tries), []
    for side in (-1, 1):
        beyond = sorted((each for each in tries if side * (each - best) > 0), key=lambda each: abs(each - best))
        rise = tries[beyond[0]] - tries[best] if beyond else 0
        if len(beyond) < 2 and rise < TIE:
            wanted.append([best, *beyond][-1] + side)
        elif rise > CLIFF and abs(beyond[0] - best) > FINEST:
            wanted.append((best + beyond[0]) / 2)
    return [each for each in wanted if abs(each) <= MOST_DOUBLINGS]


def tuned(tries: Mapping[float, float]) -> Tuning | None:
    """The vertex of the parabola through the best try and its neighbours. None if it lacks one of them."""
    rates, best = sorted(tries), _best(tries)
    if best in (rates[0], rates[-1]):
        return None
    near = rates[rates.index(best) - 1 : rates.index(best) + 2]
    rises = [min(tries[each] - tries[best], CLIFF) for each in near]
    curvature, slope, _ = np.polyfit(np.subtract(near, best), rises, 2)
    vertex, spacing = best - (slope / (2 * curvature) if any(rises) else 0), (near[2] - near[0]) / 2
    return Tuning(round(8 * vertex) / 8, float(curvature), spacing, SKEW * spacing)


def _best(tries: Mapping[float, float]) -> float:
    """Of rates that all diverge, the lowest; of equal ones, the first that was tried."""
    best = min(tries, key=tries.__getitem__)
    return best if math.isfinite(tries[best]) else min(tries)
