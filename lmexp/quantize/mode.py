"""What the modes share: finding a model's linear layers and taking over their forward pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from lmexp.contracts import DeclaresMatrices, Weights
from lmexp.errors import UserError
from lmexp.hardware.base import Feature
from lmexp.models import LanguageModel, compute_dtype
from lmexp.models.kernels.grouped import GroupedLinear, one_by_one
from lmexp.models.layers import is_linear, is_transposed, mix_in

if TYPE_CHECKING:
    from lmexp.parallel.dims import ParallelDims


class Quantized(nn.Module):
    """Mixed into a linear layer's class, so that its parameters keep their names and initialisation."""

    mode: Mode
    transposed: bool
    weight: Tensor
    bias: Tensor | None
    input_norm: nn.RMSNorm | None

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = compute_dtype(inputs)
        if self.input_norm is not None:
            inputs = self.input_norm(inputs.to(self.input_norm.weight.dtype))
        tokens = inputs.reshape(-1, inputs.size(-1)).to(dtype)
        outputs = self.mode.project(tokens, self.weight.T if self.transposed else self.weight, self.training)
        if self.bias is not None:
            outputs = outputs + self.bias.to(dtype)
        return outputs.unflatten(0, inputs.shape[:-1])


class QuantizedGroups(nn.Module):
    """The same for experts. They take turns, so the host waits to learn how many tokens each has."""

    mode: Mode

    def product(self, tokens: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # every count would be a new graph
            return torch.compiler.disable(self.product)(tokens, weight, ends)
        project = partial(self.mode.project, training=self.training)
        return one_by_one(tokens, weight.unflatten(0, (len(ends), -1)), ends, project)

    def has_kernel(self, tokens: Tensor, ends: Tensor) -> bool:
        return False


@dataclass
class Mode(ABC):
    """The `quantize` node. It acts on every linear layer in the blocks, and on the head if `head` is set."""

    head: bool = False

    synchronises = True  # whether replicas can average its weights
    takes_experts = False  # whether a model may have some
    experts = False  # whether they are quantized too
    feature: ClassVar[Feature] = "int8"  # that the hardware must have

    @abstractmethod
    def project(self, tokens: Tensor, weight: Tensor, training: bool) -> Tensor:
        """`tokens @ weight.T` in the dtype of `tokens`. Rounding is stochastic only in training."""

    def export(self, model: LanguageModel, weights: Weights) -> tuple[Weights | None, str]:
        """The plain model's weights, or None if none stands for `model`; and a sentence on what they are."""
        return weights, "These are the float weights of a quantized run; the export multiplies in float."

    def apply(self, model: LanguageModel) -> None:
        """Convert a whole model whose parameters are on the meta device."""
        in_blocks = {layer for block in model.block_modules() for layer in block.modules()}
        head = _head(model, in_blocks) if self.head else None
        layer: Any
        for name, layer in model.named_modules():
            is_router = isinstance(layer, DeclaresMatrices) and layer.matrices == 0
            if (isinstance(layer, GroupedLinear) or is_router) and not self.takes_experts:
                raise UserError("Experts can be quantized only to FP8: use quantize=fp8 or quantize=none.")
            if isinstance(layer, GroupedLinear):
                if self.experts:
                    mix_in(QuantizedGroups, layer)
                    layer.mode = self  # type: ignore[assignment]
            elif layer is head or (layer in in_blocks and is_linear(layer)):
                mix_in(Quantized, layer)
                layer.mode, layer.transposed, layer.input_norm = self, is_transposed(layer), None
            elif layer in in_blocks and not is_router and _holds_matrices(model, name, layer):
                raise UserError(
                    f"{name} is a {type(layer).__name__}, and only plain linear layers can be quantized: "
                    "use quantize=none."
                )
        model.quantized = True

    def check(self, optimizer: partial | None, dims: ParallelDims) -> None:
        """Refuse what cannot work. Called after `apply`, with no optimizer if nothing trains."""
        if dims.tp > 1:
            raise UserError(
                "Quantization scales whole rows, which tensor parallelism cuts: use parallel=fsdp or quantize=none."
            )


def quantized_layers(model: nn.Module) -> dict[str, Quantized]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Quantized)}


def _holds_matrices(model: LanguageModel, name: str, layer: nn.Module) -> bool:
    return not all(model.is_norm_or_bias(key) for key, _ in layer.named_parameters(name, recurse=False))


def _head(model: LanguageModel, in_blocks: set[nn.Module]) -> nn.Linear:
    for name, layer in reversed(list(model.named_modules())):
        if isinstance(layer, nn.Linear) and layer not in in_blocks and layer.out_features == model.vocab_size:
            if not is_linear(layer):
                raise UserError(
                    f"{name} has a forward of its own, which quantizing would drop: set quantize.head=false."
                )
            return layer
    raise UserError("This model has no linear layer onto the vocabulary: set quantize.head=false.")
