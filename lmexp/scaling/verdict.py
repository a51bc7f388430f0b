"""How much compute a variant saves against the baseline, and what that means in words."""

from typing import NamedTuple

import numpy as np

from lmexp.scaling.fits import Fit, interval

EQUAL = 1e-6  # in the logarithm of a multiplier: the fits are no more exact
SHRINKS = "a gain that shrinks with size"


class Multiplier(NamedTuple):
    """The baseline's FLOPs to reach a loss, over the variant's. Each takes the best of the sizes that it trained."""

    loss: float
    value: float
    interval: list[float]
    extrapolated: bool


class Verdict(NamedTuple):
    words: str
    at_scale: Multiplier  # at the lowest loss that both have reached
    at_start: Multiplier | None  # at the highest; None if the two have no range in common


def judge(variant: Fit, baseline: Fit) -> Verdict:
    fits = baseline, variant
    lowest, highest = max(fit.fitted.min() for fit in fits), min(fit.fitted.max() for fit in fits)
    at_scale, late = _multiplier(variant, baseline, lowest)
    low, high = interval(late)
    words = "better" if low > EQUAL else "worse" if high < -EQUAL else "within noise"
    if highest <= lowest:
        return Verdict(words, at_scale, None)
    at_start, early = _multiplier(variant, baseline, highest)
    with np.errstate(invalid="ignore"):
        shrinks = interval(early)[0] > EQUAL and interval(late - early)[1] < -EQUAL
    return Verdict(SHRINKS if shrinks and words != "worse" else words, at_scale, at_start)


def _multiplier(variant: Fit, baseline: Fit, loss: float) -> tuple[Multiplier, np.ndarray]:
    """With its logarithm under each refit."""
    with np.errstate(invalid="ignore", divide="ignore"):
        value = baseline.flops_to_reach(loss, baseline.law) / variant.flops_to_reach(loss, variant.law)
        refitted = baseline.flops_to_reach(loss, baseline.refits) / variant.flops_to_reach(loss, variant.refits)
        logs = np.log(refitted)
    extrapolated = any(fit.extrapolates(*map(float, fit.cheapest(loss, fit.law))) for fit in (baseline, variant))
    return Multiplier(float(loss), float(value), interval(refitted), extrapolated), logs
