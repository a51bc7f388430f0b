"""A ladder's sizes: the user's model at other widths, with its depth, head size and MLP ratio held fixed."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from lmexp.config import Config

LEAST_HEAD_SIZE = 16
MLP_MULTIPLE = 8
# In the least step that the heads allow: 2, 3, 4, 6, 8... A model of one narrow head lies off the others' law.
WIDTHS = sorted(factor * 2**power for factor in (2, 3) for power in range(16))
TOKENS_PER_PARAMETER = 8  # at least, in the largest run. Then the grid is likely to hold the best size for a budget


class Size(NamedTuple):
    scale: Fraction  # of the width
    split: int  # into how many heads each of the model's own is cut

    def of(self, model: Config) -> dict[str, int]:
        """The keys that change in a resolved `model` node."""
        sizes = {"width": round(model["width"] * self.scale)}
        sizes |= {key: int(model[key] * self.scale * self.split) for key in ("heads", "kv_heads")}
        sizes["mlp_width"] = MLP_MULTIPLE * math.ceil(model["mlp_width"] * self.scale / MLP_MULTIPLE)
        return sizes | ({"head_width": model["head_width"] // self.split} if model.get("head_width") else {})


def choose_sizes(
    models: Sequence[Config],
    head_ranks: int,
    count: int,
    flops_per_token: Callable[[Size], float],
    tokens_afforded: Callable[[list[float]], float],
) -> list[Size]:
    """The largest `count` in a row that the budget trains long enough, or else the smallest that there are.

    Heads are cut smaller only where whole ones would make even the narrowest models too large. `head_ranks` share them.
    """
    cost, kv_heads = cache(flops_per_token), math.gcd(*(model["kv_heads"] for model in models))
    head_size = math.gcd(*(model.get("head_width") or model["width"] // model["heads"] for model in models))

    def is_affordable(sizes: list[Size]) -> bool:
        return tokens_afforded([cost(size) for size in sizes]) >= TOKENS_PER_PARAMETER * cost(sizes[-1]) / 6

    for split in (2**power for power in itertools.count()):
        windows = _windows(Fraction(head_ranks, kv_heads * split), split, count)
        smallest = next(windows)
        if is_affordable(smallest):
            return [smallest, *itertools.takewhile(is_affordable, windows)][-1]
        if head_size % (4 * split) or head_size // (2 * split) < LEAST_HEAD_SIZE:
            break
    return smallest


def _windows(unit: Fraction, split: int, count: int) -> Iterator[list[Size]]:
    for first in range(len(WIDTHS) - count + 1):
        yield [Size(unit * units, split) for units in WIDTHS[first : first + count]]
