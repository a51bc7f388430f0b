"""A law for each variant, and a verdict on each against the baseline."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lmexp.config.composition import suggestion
from lmexp.errors import UserError
from lmexp.scaling.fits import REFITS, Fit, SeedNoise, interval, why_no_fit
from lmexp.scaling.law import LEAST_EXPONENT, MOST_EXPONENT, Law
from lmexp.scaling.points import Point
from lmexp.scaling.verdict import SHRINKS, Verdict, judge

MOST_MISFIT = 0.03  # the root mean square of the relative residuals
FEW_RUNS = 12  # resampling fewer gives intervals that miss the truth more often than they claim
LEAST_FLOOR = 0.01  # of E, as a share of the lowest loss
LEAST_EFFECT = 0.002  # the share of the loss that a term must explain over the runs' range


@dataclass(frozen=True)
class Study:
    fits: list[Fit]  # the baseline's first
    verdicts: dict[str, Verdict]
    flops: float  # the budget for which each variant's best size is given
    warnings: list[str]

    @cached_property
    def reports(self) -> list[dict[str, Any]]:
        return [self._report(fit) for fit in self.fits]

    def as_json(self) -> dict[str, Any]:
        return {"baseline": self.fits[0].name, "fits": self.reports, "warnings": self.warnings}

    def _report(self, fit: Fit) -> dict[str, Any]:
        verdict = self.verdicts.get(fit.name)
        intervals = {name: interval(values) for name, values in fit.refits._asdict().items()}
        return {
            "name": fit.name,
            "runs": len(fit.points),
            **{name: float(value) for name, value in fit.law._asdict().items()},
            "intervals": intervals | {"compute_multiplier": verdict.at_scale.interval if verdict else [1.0, 1.0]},
            "compute_multiplier": verdict.at_scale.value if verdict else 1.0,
            "verdict": verdict.words if verdict else "baseline",
            "at_scale": verdict and verdict.at_scale._asdict(),
            "at_start": verdict and verdict.at_start and verdict.at_start._asdict(),
            "optimum": fit.optimum(self.flops),
            "held_out": fit.held_out(),
        }


def fit_laws(
    points: Sequence[Point],
    baseline: str | None = None,
    flops: float | None = None,
    warnings: Sequence[str] = (),
    refits: int = REFITS,
) -> Study:
    """The baseline is by default the variant of that name, or else the first. `flops` is that of the costliest run."""
    names = list(dict.fromkeys(point.variant for point in points))
    baseline = baseline or next((name for name in names if name.lower() == "baseline"), names[0])
    if baseline not in names:
        raise UserError(f"There is no variant {baseline!r}.{suggestion(baseline, names)}")
    noise, fits, notes = SeedNoise.among(points), list[Fit](), list(warnings)
    for name in sorted(names, key=lambda name: name != baseline):
        own = [point for point in points if point.variant == name]
        if not (reason := why_no_fit(own)):
            fit = Fit(own, noise, len(fits), refits)
            reason = _why_unsound(fit)
        if reason and name == baseline:
            raise UserError(f"The runs of {name} cannot support a fit: {reason}.")
        if reason:
            notes.append(f"The runs of {name} cannot support a fit: {reason}.")
        else:
            fits.append(fit)
            notes += _cautions(fit)
    lineages = Counter(point.lineage for point in points if point.lineage)
    if max(lineages.values(), default=0) > 1 and not noise.degrees_of_freedom:
        notes.append("Some runs are forks of others and none has a second seed, so the intervals are too narrow.")
    verdicts = {fit.name: judge(fit, fits[0]) for fit in fits[1:]}
    notes += [
        f"The lead of {name} may be gone: at a loss of {each.at_scale.loss:.4g}, the fit has it need "
        f"{1 / each.at_scale.value:.2f} times the baseline's compute."
        for name, each in verdicts.items()
        if each.words == SHRINKS and 0 < each.at_scale.value < 1
    ]
    return Study(fits, verdicts, flops or float(fits[0].flops.max()), notes)


def _effects(fit: Fit) -> dict[str, float]:
    """By what share of the loss each term falls, from the least of its values to the most."""
    law: Law = fit.law
    terms = {"alpha": law.A / fit.parameters**law.alpha, "beta": law.B / fit.tokens**law.beta}
    return {name: float(np.ptp(term) / fit.losses.mean()) for name, term in terms.items()}


def _why_unsound(fit: Fit) -> str | None:
    if _effects(fit)["beta"] < LEAST_EFFECT:
        return "its loss does not fall with more tokens"
    return None


def _cautions(fit: Fit) -> Iterator[str]:
    if len(fit.points) < FEW_RUNS:
        yield f"With {len(fit.points)} runs for five parameters, the intervals of {fit.name} may be too narrow."
    if (misfit := float(np.sqrt(np.mean((fit.losses / fit.fitted - 1) ** 2)))) > MOST_MISFIT:
        yield f"The law misses the runs of {fit.name} by {misfit:.1%} on average: look at its residuals."
    if _effects(fit)["alpha"] < LEAST_EFFECT:
        yield f"The loss of {fit.name} does not fall with size, so its runs say nothing of larger models: train longer."
    if fit.cheapest(fit.fitted.min(), fit.law)[0] <= fit.parameters.min():
        yield (
            f"The smallest size of {fit.name} is its cheapest way to every loss, so a multiplier speaks of longer "
            "runs and not of larger models: train longer, with a larger --budget for a ladder."
        )
    ranges = {name: interval(getattr(fit.refits, name)) for name in ("alpha", "beta")}
    loose = [name for name, (low, high) in ranges.items() if low <= LEAST_EXPONENT or high >= MOST_EXPONENT]
    if loose := ["E"] * bool(LEAST_FLOOR * fit.losses.min() > fit.law.E) + loose:
        yield f"The runs of {fit.name} do not pin down {' and '.join(loose)}, so do not extrapolate from its law."
