"""What happens to one micro-batch, under every strategy: forward, objective, scale."""

import torch
from torch import Tensor

from lmexp.models import LanguageModel


class MicroStep:
    """Takes the place of the model's `forward`, so that it runs whichever engine calls the model.

    It is then also inside the hooks in which FSDP and ZeRO 3 gather the head. In training the last stage returns
    the scaled loss, ready for `backward`. The other stages return hidden states, in the dtype that they travel in.
    """

    def __init__(self, model: LanguageModel, autocast: torch.autocast, hidden_dtype: torch.dtype | None) -> None:
        self.model, self.hidden_dtype = model, hidden_dtype  # None on the last stage
        self.model_forward = autocast(model.forward)
        self.running = False
        self.start_step(1.0)
        model.forward = self.forward  # type: ignore[method-assign]

    def start_step(self, scale: float) -> None:
        self.scale = scale
        self.losses: list[Tensor] = []  # the unscaled sum of each micro-batch

    def forward(
        self, inputs: Tensor, positions: Tensor | None = None, targets: Tensor | None = None, per_row: bool = False
    ) -> Tensor:
        nested, self.running = self.running, True  # a model may call itself, as on a chunk of its rows
        try:
            outputs = self.model_forward(inputs, positions, targets, per_row=per_row)
        finally:
            self.running = nested
        if self.hidden_dtype is not None and not nested:
            return outputs.to(self.hidden_dtype).contiguous()
        if nested or per_row or targets is None:
            return outputs
        self.losses.append(outputs.detach())
        return outputs * self.scale
