"""PolyLoss (Poly-1): cross-entropy is a series in 1 - p, and this gives its first term more weight."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional


@dataclass
class PolyLoss:
    epsilon: float = 1.0

    def token_losses(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        cross_entropy = functional.cross_entropy(logits, targets, reduction="none")
        return {"loss": cross_entropy + self.epsilon * (1 - (-cross_entropy).exp()), "cross_entropy": cross_entropy}
