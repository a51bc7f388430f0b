"""Float weights, with the three matrix products of a linear layer in int8."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lmexp.contracts import Weights
from lmexp.models.base import LanguageModel
from lmexp.quantize.mode import Mode
from lmexp.quantize.rows import int8_product, quantize_rows


@dataclass
class Int8Mixed(Mode):
    """Each product has its own switch."""

    output: bool = True
    grad_input: bool = True
    grad_weight: bool = True
    stochastic: bool = False

    def project(self, tokens: Tensor, weight: Tensor, training: bool) -> Tensor:
        switches = self.output, self.grad_input, self.grad_weight, self.stochastic and training
        return _Products.apply(tokens, weight.to(tokens.dtype), *switches)

    def export(self, model: LanguageModel, weights: Weights) -> tuple[Weights | None, str]:
        return weights, "These are the float weights of an int8_mixed run; the export multiplies in float."


def _product(left: Tensor, right: Tensor, in_int8: bool, stochastic: bool) -> Tensor:
    if not in_int8:
        return left @ right
    return int8_product(quantize_rows(left, stochastic), quantize_rows(right.T, stochastic), left.dtype)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weight: Tensor, output: bool, grad_input: bool, grad_weight: bool, stochastic: bool
    ) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        ctx.switches = grad_input, grad_weight, stochastic
        return _product(tokens, weight.T, output, stochastic)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, weight), (grad_input, grad_weight, stochastic) = ctx.saved_tensors, ctx.switches
        of_tokens = _product(upstream, weight, grad_input, stochastic) if ctx.needs_input_grad[0] else None
        of_weight = _product(upstream.T, tokens, grad_weight, stochastic) if ctx.needs_input_grad[1] else None
        return of_tokens, of_weight, None, None, None, None
