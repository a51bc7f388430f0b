"""Runs that follow a known law."""

import numpy as np

from lmexp.scaling import Point

TRUTH = {"E": 1.0, "A": 25.0, "B": 150.0, "alpha": 0.35, "beta": 0.38}
SIZES, LENGTHS = (5e4, 1.5e5, 4e5, 1.2e6), (5e5, 1e6, 2e6, 4e6, 8e6)


def true_loss(parameters, tokens):
    return TRUTH["E"] + TRUTH["A"] / parameters ** TRUTH["alpha"] + TRUTH["B"] / tokens ** TRUTH["beta"]


def runs(name, draw, noise=0.001, multiplier=lambda flops: 1.0, seed_noise=0.0, seeds=1):
    """A variant does as well as the baseline would with `multiplier` times its compute, spent alike on N and D."""
    points = []
    for size in SIZES:
        for seed in range(seeds if size == SIZES[0] else 1):
            shift, lineage = seed_noise * draw.normal(), f"{name} {size} {seed}" if seed_noise else None
            for tokens in LENGTHS:
                gain = multiplier(6 * size * tokens) ** 0.5
                loss = true_loss(size * gain, tokens * gain) * np.exp(shift + noise * draw.normal())
                points.append(Point(name, size, tokens, float(loss), 6 * size * tokens, lineage))
    return points


def write_table(path, points):
    rows = (f'"{each.variant}",{each.parameters},{each.tokens},{each.loss}\n' for each in points)
    path.write_text("variant,parameters,tokens,loss\n" + "".join(rows))
    return path
