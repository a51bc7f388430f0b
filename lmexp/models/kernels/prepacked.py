"""A CPU rearranges a matrix for each product. For a few tokens that is much of the work, so it is done once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.hardware import Cpu
from lmexp.models.layers import compute_dtype, mix_in

MEMORY_SHARE = 1 / 8  # of the host's, that the rearranged copies may take


class Prepacked(nn.Module):
    weight: Tensor
    bias: Tensor | None
    prepacked: dict[torch.dtype, tuple[Tensor, Tensor | None]]

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = compute_dtype(inputs)
        if not (dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())):
            return super().forward(inputs)
        if dtype not in self.prepacked:
            matrix = torch.ops.mkldnn._reorder_linear_weight(self.weight.to(dtype), len(inputs))
            self.prepacked[dtype] = matrix, None if self.bias is None else self.bias.to(dtype)
        return torch.ops.mkldnn._linear_pointwise(inputs.to(dtype), *self.prepacked[dtype], "none", [], "")


@contextmanager
def with_matrices_prepacked(model: nn.Module) -> Iterator[None]:
    """For passes without gradients, while the weights stay as they are."""
    plain = (each for each in model.modules() if type(each) is nn.Linear and type(each.weight) is nn.Parameter)
    layers: list[Any] = [each for each in plain if each.weight.is_cpu and each.weight.numel()]
    has_kernel = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    if not has_kernel or sum(each.weight.nbytes for each in layers) > MEMORY_SHARE * (Cpu().memory_bytes() or 0):
        layers = []
    try:
        for layer in layers:
            layer.prepacked = {}
            mix_in(Prepacked, layer)
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
            del layer.prepacked
