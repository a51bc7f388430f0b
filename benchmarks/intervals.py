"""How often the intervals of `lmexp scaling` hold the truth, on simulated ladders of two equal variants.

python benchmarks/intervals.py
"""

from collections import Counter

import numpy as np

from lmexp.scaling import Point, fit_laws
from lmexp.scaling.fits import interval

TRUTH = {"E": 1.0, "alpha": 0.35, "beta": 0.38}
SIZES, LENGTHS = (7e4, 1.45e5, 2.5e5, 5.3e5), (1e6, 2e6, 4e6, 8e6)
# How many sizes and lengths; the noise of each run's loss; and that of what a lineage shares.
GRIDS = ((4, 0.003, 0.0), (4, 0.01, 0.0), (4, 0.002, 0.005), (3, 0.003, 0.0))
LADDERS, REFITS = 100, 200


def ladder(name: str, draw: np.random.Generator, count: int, noise: float, seed_noise: float) -> list[Point]:
    points = []
    for size in SIZES[:count]:
        for seed in range(3 if seed_noise and size == SIZES[0] else 1):
            shift, lineage = seed_noise * draw.normal(), f"{name} {size} {seed}" if seed_noise else None
            for tokens in LENGTHS[:count]:
                loss = TRUTH["E"] + 25 / size ** TRUTH["alpha"] + 150 / tokens ** TRUTH["beta"]
                loss *= np.exp(shift + noise * draw.normal())
                points.append(Point(name, size, tokens, loss, 6 * size * tokens, lineage))
    return points


def main() -> None:
    print(
        "| Sizes and lengths | Noise of a run | Of a seed | "
        + " | ".join(f"Holds {name}" for name in TRUTH)
        + " | Told apart |"
    )
    print("|---" * 7 + "|")
    for count, *noises in GRIDS:
        draw, counts = np.random.default_rng(1), Counter[str]()
        for _ in range(LADDERS):
            study = fit_laws(ladder("a", draw, count, *noises) + ladder("b", draw, count, *noises), refits=REFITS)
            counts["told apart"] += study.verdicts["b"].words != "within noise"
            for fit in study.fits:
                ranges = {name: interval(getattr(fit.refits, name)) for name in TRUTH}
                counts.update(name for name, (low, high) in ranges.items() if low <= TRUTH[name] <= high)
        shares = [*noises, *(counts[name] / (2 * LADDERS) for name in TRUTH), counts["told apart"] / LADDERS]
        print(f"| {count} | " + " | ".join(f"{share:.1%}" for share in shares) + " |", flush=True)


if __name__ == "__main__":
    main()
