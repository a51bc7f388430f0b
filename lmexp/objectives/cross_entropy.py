"""Next-token cross-entropy, with PaLM's z-loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from lmexp.contracts import Logits
from lmexp.objectives.base import Objective

if TYPE_CHECKING:
    from torch import Tensor


class CrossEntropy(Objective):
    def __init__(self, z_loss: Annotated[float, Field(ge=0, le=1e6)] = 0.0) -> None:
        self.z_loss = z_loss
        methods = ("losses", "token_losses")
        self.is_as_below = all(getattr(type(self), name) is vars(CrossEntropy)[name] for name in methods)
        self.is_cross_entropy = self.is_as_below and not z_loss

    def losses(self, logits: Logits) -> Mapping[str, Tensor]:
        if self.is_cross_entropy:
            return {"loss": logits.cross_entropy()}
        return logits.with_z_loss(self.z_loss) if self.is_as_below else super().losses(logits)

    def token_losses(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        from lmexp.models.logits import z_loss_terms

        return z_loss_terms(self.z_loss, logits, targets)

    def _sums(self, logits: Logits) -> Mapping[str, Tensor]:
        """A subclass that only adds to `losses` keeps the fused kernel."""
        is_ours = getattr(self.token_losses, "__func__", None) is CrossEntropy.token_losses
        return logits.with_z_loss(self.z_loss) if is_ours else super()._sums(logits)
