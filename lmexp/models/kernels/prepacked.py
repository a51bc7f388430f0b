"""A CPU rearranges a bf16 matrix for each product. For a few tokens that is much of the work, so it is done once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.models.layers import compute_dtype, mix_in

MOST_ELEMENTS = 2**31  # of a model, since the rearranged matrices are copies


class Prepacked(nn.Module):
    weight: Tensor
    bias: Tensor | None
    prepacked: Any = None

    def forward(self, inputs: Tensor) -> Tensor:
        if compute_dtype(inputs) != torch.bfloat16:
            return super().forward(inputs)
        if self.prepacked is None:
            matrix = torch.ops.mkldnn._reorder_linear_weight(self.weight.bfloat16(), len(inputs))
            self.prepacked = matrix, None if self.bias is None else self.bias.bfloat16()
        return torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), *self.prepacked, "none", [], "")


@contextmanager
def with_matrices_prepacked(model: nn.Module) -> Iterator[None]:
    """For passes without gradients, while the weights stay as they are."""
    layers = [each for each in model.modules() if type(each) is nn.Linear and type(each.weight) is nn.Parameter]
    layers = [each for each in layers if each.weight.is_cpu and each.weight.numel()]
    is_quicker = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    if not is_quicker or sum(each.weight.numel() for each in layers) > MOST_ELEMENTS:
        layers = []
    try:
        for layer in layers:
            mix_in(Prepacked, layer)
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
            vars(layer).pop("prepacked", None)
