"""Next-token cross-entropy, with PaLM's z-loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

if TYPE_CHECKING:
    from torch import Tensor


class CrossEntropy:
    def __init__(self, z_loss: Annotated[float, Field(ge=0, le=1e6)] = 0.0) -> None:
        self.z_loss = z_loss

    def token_losses(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        normaliser = logits.logsumexp(dim=1)
        cross_entropy = normaliser - logits.gather(1, targets[:, None])[:, 0]
        z_loss = self.z_loss * normaliser.square()
        return {"loss": cross_entropy + z_loss, "cross_entropy": cross_entropy, "z_loss": z_loss}
