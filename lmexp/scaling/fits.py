"""One variant's law, with refits to its resampled runs, from which every interval is read."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lmexp.compare.groups import CONFIDENCE
from lmexp.scaling.law import Fitter, Law
from lmexp.scaling.points import Point

REFITS = 1000
LEAST_RUNS, LEAST_VALUES = 6, 3
LEAST_SPREAD = 0.1  # of log tokens, at a given size
EDGE = 1.05  # a size or length within this factor of the runs' range is no extrapolation


class SeedNoise(NamedTuple):
    """How far the seed moves the logarithm of the loss. Runs that fork from one another share that shift."""

    std: float = 0.0
    degrees_of_freedom: int = 0

    @classmethod
    def among(cls, points: Sequence[Point]) -> "SeedNoise":
        """From the lineages of one size, each by its mean over the lengths that all of them have."""
        sizes: dict[tuple, dict[str | None, dict[float, float]]] = defaultdict(lambda: defaultdict(dict))
        for point in points:
            sizes[point.variant, point.parameters][point.lineage][point.tokens] = np.log(point.loss)
        squares, degrees = 0.0, 0
        for lineages in sizes.values():
            if shared := set.intersection(*map(set, lineages.values())):
                means = [np.mean([losses[tokens] for tokens in shared]) for losses in lineages.values()]
                squares, degrees = squares + float(np.var(means)) * len(means), degrees + len(means) - 1
        return cls((squares / max(degrees, 1)) ** 0.5, degrees)

    def shifts(self, points: Sequence[Point], draw: np.random.Generator, refits: int) -> np.ndarray:
        """Resampling runs cannot see what a lineage shares, so each refit moves each lineage as another seed would."""
        if not self.degrees_of_freedom:
            return np.zeros((refits, len(points)))
        members = Counter(point.lineage for point in points)
        shared = np.array(
            [[point.lineage == each for point in points] for each in members if each and members[each] > 1]
        )
        # The same for every variant, since they share one estimate.
        stds = self.std / np.sqrt(
            np.random.default_rng(0).chisquare(self.degrees_of_freedom, refits) / self.degrees_of_freedom
        )
        return stds[:, None] * draw.normal(size=(refits, len(shared))) @ shared.reshape(-1, len(points))


def why_no_fit(points: Sequence[Point]) -> str | None:
    parameters, tokens = np.array([(point.parameters, point.tokens) for point in points]).T
    counts = len(set(zip(parameters, tokens, strict=True))), len(set(parameters)), len(set(tokens))
    if counts[0] < LEAST_RUNS or min(counts[1:]) < LEAST_VALUES:
        return (
            "it has {} different runs, of {} sizes and {} lengths, and a law needs at least {} runs, of {} of each"
        ).format(*counts, LEAST_RUNS, LEAST_VALUES)
    size, length = np.log([parameters, tokens])
    if np.std(length - np.polyval(np.polyfit(size - size.mean(), length, 1), size - size.mean())) < LEAST_SPREAD:
        return "its tokens grow in step with its parameters, so their effects are confounded: vary each size's length"
    return None


def interval(values: np.ndarray) -> list[float]:
    """Of percentiles that are among the values, some of which may be infinite."""
    tail = (1 - CONFIDENCE) / 2
    low, high = np.where(np.isnan(values), [[-np.inf], [np.inf]], values)
    return [float(np.quantile(low, tail, method="lower")), float(np.quantile(high, 1 - tail, method="higher"))]


class Fit:
    def __init__(self, points: Sequence[Point], noise: SeedNoise, seed: int, refits: int = REFITS) -> None:
        self.name = points[0].variant
        self.points = points = sorted(points, key=lambda point: (point.parameters, point.tokens))
        self.parameters, self.tokens, self.losses, self.flops = np.array(
            [(point.parameters, point.tokens, point.loss, point.flops) for point in points], dtype=float
        ).T
        fitter = Fitter(self.parameters, self.tokens)
        self.law = fitter.fit(self.losses)
        self.fitted = self.law.loss(self.parameters, self.tokens)
        shifts = noise.shifts(points, np.random.default_rng([seed, 1]), refits)
        self.refits = fitter.refit(self.law, self.losses * np.exp(shifts), self._resamples(refits))

    def _resamples(self, count: int) -> np.ndarray:
        """How often each run is drawn. Variants with as many runs get the same draws, and so are compared in pairs."""
        runs = len(self.points)
        counts = np.random.default_rng(0).multinomial(runs, np.full(runs, 1 / runs), size=8 * count)
        values = [
            (counts @ (each[:, None] == np.unique(each)) > 0).sum(axis=1) for each in (self.parameters, self.tokens)
        ]
        return np.resize(counts[np.minimum(*values) >= LEAST_VALUES], (count, runs))

    def overhead(self, parameters: np.ndarray) -> np.ndarray:
        """A token's real FLOPs over 6 for each parameter, which attention raises, and embeddings and experts lower."""
        return np.interp(np.log(parameters), np.log(self.parameters), self.flops / (6 * self.parameters * self.tokens))

    def cheapest(self, loss: float, law: Law) -> tuple[np.ndarray, np.ndarray]:
        """Within the range of sizes that was trained."""
        return law.cheapest(loss, self.parameters.min(), self.parameters.max())

    def flops_to_reach(self, loss: float, law: Law) -> np.ndarray:
        parameters, tokens = self.cheapest(loss, law)
        with np.errstate(over="ignore"):
            return 6 * parameters * tokens * self.overhead(parameters)

    def extrapolates(self, parameters: float, tokens: float) -> bool:
        pairs = (parameters, self.parameters), (tokens, self.tokens)
        return not all(seen.min() / EDGE <= value <= seen.max() * EDGE for value, seen in pairs)

    def optimum(self, flops: float) -> dict[str, Any]:
        """The size and length that make the most of a budget."""

        def under(law: Law) -> dict[str, np.ndarray]:
            parameters = law.optimal_parameters(flops / self.overhead(law.optimal_parameters(flops)))
            tokens = flops / (6 * parameters * self.overhead(parameters))
            return {"parameters": parameters, "tokens": tokens, "loss": law.loss(parameters, tokens)}

        with np.errstate(all="ignore"):
            best = {name: float(value) for name, value in under(self.law).items()}
            intervals = {name: interval(values) for name, values in under(self.refits).items()}
        extrapolated = self.extrapolates(best["parameters"], best["tokens"])
        return {"flops": flops, **best, "intervals": intervals, "extrapolated": extrapolated}

    def held_out(self) -> dict[str, float] | None:
        """How well the other runs predict the costliest one."""
        largest = max(self.points, key=lambda point: point.flops)
        left = (self.parameters == largest.parameters) & (self.tokens == largest.tokens)
        if why_no_fit([point for point, is_left in zip(self.points, left, strict=True) if not is_left]):
            return None
        law = Fitter(self.parameters[~left], self.tokens[~left]).fit(self.losses[~left])
        loss, predicted = float(self.losses[left].mean()), float(law.loss(largest.parameters, largest.tokens))
        sizes = {"parameters": largest.parameters, "tokens": largest.tokens}
        return sizes | {"loss": loss, "predicted": predicted, "error": predicted / loss - 1}
