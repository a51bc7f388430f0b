"""Two operations with a backward pass of fewer sweeps over memory than autograd's."""

from typing import Any

import torch
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    """torch fuses this on accelerators and under the compiler, but not in eager mode on a CPU."""

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_cpu and not torch.compiler.is_compiling():
            return RMSNormOnCpu.apply(inputs, self.weight, self.eps)
        return super().forward(inputs)


class RMSNormOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        exact = inputs.float()
        mean_square = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_().div_(len(weight))
        scale = mean_square.add_(eps).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return (exact * scale).mul_(weight).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weight, scale = (saved.float() for saved in ctx.saved_tensors)
        upstream = upstream.float().contiguous()
        # LayerNorm's fused backward with a mean of zero, less the term that it adds for that mean.
        for_inputs, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream,
            inputs,
            weight.shape,
            torch.zeros_like(scale),
            scale.contiguous(),
            weight,
            None,
            [True, True, False],
        )
        with torch.autocast("cpu", enabled=False):
            for_inputs += (upstream @ weight)[..., None] * scale / len(weight)
        return for_inputs, for_weight, None


class SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        positive = inputs.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return (upstream * ctx.saved_tensors[0]).mul_(2)


def squared_relu(inputs: Tensor) -> Tensor:
    return SquaredRelu.apply(inputs)
