"""Loss scaling for fp16. torch's GradScaler cannot agree on an overflow across shards and stages."""

import torch
from torch import Tensor

from lmexp.contracts import SavedState

GROWTH_INTERVAL_STEPS = 2000


class LossScale:
    """Unless it is enabled, the scale stays 1."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled, self.scale, self.good_steps = enabled, 2.0**16 if enabled else 1.0, 0

    def update(self, finite: bool) -> bool:
        """Whether this was an overflow that a lower scale may cure."""
        self.good_steps = self.good_steps + 1 if finite and self.enabled else 0
        if self.good_steps == GROWTH_INTERVAL_STEPS:
            self.scale, self.good_steps = self.scale * 2, 0
        backs_off = not finite and self.scale > 1
        if backs_off:
            self.scale /= 2
        return backs_off

    def state(self) -> dict[str, Tensor]:
        state = {"scaler/scale": torch.tensor(self.scale), "scaler/good_steps": torch.tensor(self.good_steps)}
        return state if self.enabled else {}

    def load(self, saved: SavedState) -> None:
        if self.enabled and "scaler/scale" in saved.shapes:  # a fork may come from another precision
            self.scale = float(saved.read("scaler/scale"))
            self.good_steps = int(saved.read("scaler/good_steps"))
