"""What a monitor can look at."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from lmexp.monitors.statistics import Statistic

if TYPE_CHECKING:
    from torch import Tensor

Statistics = Mapping[str, Statistic]
"""Each is logged as `<its key>/<the parameter's or block's name>`."""

Generate = Callable[..., str]
"""From a prompt to its continuation. It takes `chat` and the fields of `lmexp.contracts.Sampling`."""


class Monitor:
    """An entry under `monitor`. Override what you need. Tensors are fp32 copies of this rank's part, of any shape."""

    def gradient(self, name: str, gradient: Tensor) -> Statistics:
        """Of the whole step, before clipping."""
        return {}

    def weight(self, name: str, weight: Tensor, update: Tensor) -> Statistics:
        """After the step, and what the step has added to it."""
        return {}

    def activation(self, block: str, hidden: Tensor) -> Statistics:
        """A block's output for some of the step's tokens, as `[tokens, width]`."""
        return {}

    def attention(self, block: str, logits: Tensor) -> Statistics:
        """Some of the scaled products of queries with the keys that they see."""
        return {}

    def report(self, generate: Generate) -> Mapping[str, float | str]:
        """After the step. Every rank is called, and must generate the same things."""
        return {}


def overriding(monitors: list[Monitor], *methods: Callable) -> list[Monitor]:
    """Those that look at any of these things. Nothing is prepared for the others."""
    return [each for each in monitors if any(getattr(type(each), one.__name__) is not one for one in methods)]
