"""Runs that follow a known law."""

import numpy as np

from lmexp.scaling import Point, Results, study_of

TRUTH = {"E": 1.0, "A": 25.0, "B": 150.0, "alpha": 0.35, "beta": 0.38}
SIZES, LENGTHS = (5e4, 1.5e5, 4e5, 1.2e6), (5e5, 1e6, 2e6, 4e6, 8e6)


def true_loss(parameters, tokens):
    return TRUTH["E"] + TRUTH["A"] / parameters ** TRUTH["alpha"] + TRUTH["B"] / tokens ** TRUTH["beta"]


def runs(name, draw, noise=0.001, multiplier=lambda flops: 1.0, seed_noise=0.0, seeds=1):
    """A variant does as well as the baseline would with `multiplier` times its compute, spent alike on N and D."""
    points = []
    for size in SIZES:
        for seed in range(seeds if size == SIZES[0] else 1):
            shift = seed_noise * draw.normal()
            for tokens in LENGTHS:
                gain = multiplier(6 * size * tokens) ** 0.5
                loss = true_loss(size * gain, tokens * gain) * np.exp(shift + noise * draw.normal())
                points.append(
                    Point(name, size, tokens, float(loss), 6 * size * tokens, seed if seed_noise else None, size)
                )
    return points


def pairs(name, draw, multiplier=lambda size, tokens: 1.0, noise=0.001, seeds=4, cost=1.0, time=1.0):
    """As a ladder trains them. Under a seed all variants share a luck that is far larger than any gain."""
    points = []
    for size in (5e4, 1e5, 2e5):
        for seed in range(seeds):
            luck = 0.02 * np.random.default_rng([seed, int(size)]).normal()
            for tokens in (5 * size, 10 * size, 20 * size):
                loss = true_loss(size, tokens * multiplier(size, tokens)) * np.exp(luck + noise * draw.normal())
                points.append(Point(name, size, tokens, loss, 6 * size * tokens * cost, seed, size, tokens * time))
    return points


def fit_laws(points, **options):
    return study_of(Results(points), **options)


def write_table(path, points, columns=("variant", "parameters", "tokens", "loss")):
    rows = (",".join(f'"{getattr(each, column)}"' for column in columns) for each in points)
    path.write_text("\n".join([",".join(columns), *rows, ""]))
    return path
