"""A ladder's sizes: the user's model at other widths, with its depth, head size and MLP ratio held fixed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lmexp.config import Config
from lmexp.errors import UserError

LEAST_HEAD_SIZE = 16  # smaller heads train worse, and on a CPU slower
MULTIPLE = 8  # of an MLP's width, and of the width of a model without heads
HEAD_KEYS = ("heads", "kv_heads")


@dataclass(frozen=True)
class Size:
    units: int  # 1, 2, 3, 4, 6, 8, 12...: from 2 on, each has about twice the parameters of the one before
    unit: float  # the least share of the model's width that its heads allow
    split: int  # into how many heads each of the model's own is cut

    @property
    def larger(self) -> "Size":
        return replace(self, units=self.units * 4 // 3 if self.units % 3 == 0 else (self.units * 3 + 1) // 2)

    def of(self, model: Config) -> dict[str, int]:
        """The keys that change in a resolved `model` node."""
        scale = self.units * self.unit
        sizes = {"width": model["width"] * scale}
        sizes |= {key: model[key] * scale * self.split for key in HEAD_KEYS if model.get(key)}
        sizes |= {"head_width": model["head_width"] / self.split} if model.get("head_width") else {}
        if uneven := [key for key, value in sizes.items() if not math.isclose(value, round(value))]:
            raise UserError(
                f"At the ladder's sizes, model.{uneven[0]}={model[uneven[0]]} would become {sizes[uneven[0]]:.3g}. "
                "Name this variant in the first command of a new ladder, whose sizes will suit it."
            )
        if model.get("mlp_width"):
            sizes["mlp_width"] = MULTIPLE * math.ceil(model["mlp_width"] * scale / MULTIPLE - 1e-9)
        return {key: round(value) for key, value in sizes.items()}


def narrowest_sizes(models: Sequence[Config], head_ranks: int) -> Iterator[Size]:
    """With whole heads, and then with heads that are cut ever smaller. `head_ranks` share them."""
    if not (with_heads := [model for model in models if model.get("heads")]):
        yield Size(2, max(MULTIPLE / models[0]["width"], 1 / math.gcd(*(each["width"] for each in models))), 1)
        return
    heads = math.gcd(*(model.get("kv_heads") or model["heads"] for model in with_heads))
    head_size = math.gcd(*(model.get("head_width") or model["width"] // model["heads"] for model in with_heads))
    split = 1
    while split == 1 or (head_size % (2 * split) == 0 and head_size // split >= LEAST_HEAD_SIZE):
        # A model of one head is unlike the larger ones.
        yield Size(1 if all(model["heads"] > heads for model in with_heads) else 2, head_ranks / (heads * split), split)
        split *= 2
