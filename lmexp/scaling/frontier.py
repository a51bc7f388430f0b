"""A verdict from two scaling laws, for runs that have no pairs. Each takes the best of the sizes that both trained."""

import numpy as np

from lmexp.scaling.fits import Fit, interval
from lmexp.scaling.verdict import NOT_MEASURED, AtSize, Multiplier, Verdict, trend_of, words_for

LEAST_GROWTH = 2  # of the cheapest size, from the highest loss to the lowest, for a trend to be one of size


def judge_laws(baseline: Fit, variant: Fit, risk: float) -> Verdict | str:
    """Or why there is none."""
    fits = baseline, variant
    sizes = max(fit.parameters.min() for fit in fits), min(fit.parameters.max() for fit in fits)
    within = [fit.losses[(sizes[0] <= fit.parameters) & (fit.parameters <= sizes[1])] for fit in fits]
    lowest, highest = max(each.min(initial=np.inf) for each in within), min(each.max(initial=0) for each in within)
    if highest <= lowest:
        return "it has no range of sizes and losses in common with the baseline"
    if any(fit.law.cheapest(lowest, *sizes)[0] <= sizes[0] for fit in fits):
        return "the smallest size is the cheapest way to every loss, so the laws say nothing of larger ones"
    (start, early), (end, late) = (_at(loss, baseline, variant, sizes, risk) for loss in (highest, lowest))
    with np.errstate(invalid="ignore"):
        grew = end.parameters >= LEAST_GROWTH * start.parameters
        trend = trend_of(*interval(late - early, risk)) if grew else NOT_MEASURED
    words = words_for(end.multiplier, start.multiplier, trend)
    return Verdict(words, end.multiplier, True, [start, end], trend, NOT_MEASURED, end.multiplier, start.multiplier)


def _at(loss: float, baseline: Fit, variant: Fit, sizes: tuple[float, float], risk: float) -> tuple[AtSize, np.ndarray]:
    """With the multiplier's logarithm under each refit."""
    with np.errstate(invalid="ignore", divide="ignore"):
        value = baseline.flops_to_reach(loss, baseline.law, sizes) / variant.flops_to_reach(loss, variant.law, sizes)
        refitted = baseline.flops_to_reach(loss, baseline.refits, sizes) / variant.flops_to_reach(
            loss, variant.refits, sizes
        )
        logs = np.log(refitted)
    extrapolated = any(fit.extrapolates(*map(float, fit.law.cheapest(loss, *sizes))) for fit in (baseline, variant))
    multiplier = Multiplier(float(loss), float(value), interval(refitted, risk), extrapolated)
    parameters, tokens = map(float, variant.law.cheapest(loss, *sizes))
    return AtSize(parameters, tokens, 0, float(loss), float(loss), multiplier), logs
