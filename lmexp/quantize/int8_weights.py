"""Weights that are stored in int8 alone, and rounded stochastically after each update."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from lmexp.contracts import UpdatesInt8Weights, Weights
from lmexp.errors import UserError
from lmexp.models.base import LanguageModel
from lmexp.quantize.int8_tensor import Int8Tensor
from lmexp.quantize.mode import Mode, quantized_layers
from lmexp.quantize.rows import Int8Rows, int8_product, quantize_rows

if TYPE_CHECKING:
    from lmexp.parallel.dims import ParallelDims


@dataclass
class Int8Weights(Mode):
    """`activations` other than `float` makes the forward product an int8 one, with a scale per token."""

    activations: Literal["float", "nearest", "stochastic"] = "float"

    synchronises = False

    def apply(self, model: LanguageModel) -> None:
        super().apply(model)
        aliases = {name: first for name, first in model.canonical_names().items() if name != first}
        tied = {*aliases, *aliases.values()}
        self.row_counts = {}
        for name, layer in quantized_layers(model).items():
            if f"{name}.weight" in tied:
                raise UserError(
                    f"{name} shares its weight, so it cannot be stored in int8: "
                    "set quantize.head=false or model.tie_embeddings=false."
                )
            if layer.transposed:
                raise UserError(f"{name} stores its weight transposed: use quantize=int8_mixed.")
            weight = layer.weight
            self.row_counts[name] = len(weight)
            layer.weight = nn.Parameter(
                Int8Tensor.zeros(weight.shape, weight.dtype, weight.device), weight.requires_grad
            )

    def check(self, optimizer: partial | None, dims: ParallelDims) -> None:
        super().check(optimizer, dims)
        if optimizer and not (isinstance(optimizer.func, UpdatesInt8Weights) and optimizer.func.updates_int8_weights):
            raise UserError(
                "quantize=int8_weights needs an optimizer that rounds stochastically: "
                "use optimizer=adamw_bf16_sr, adamw_8bit or adamw_4bit."
            )
        for name, rows in self.row_counts.items():
            if rows % dims.dp_shard:
                raise UserError(
                    f"FSDP gathers int8 weights only from equal shards, and {dims.dp_shard} ranks do not divide "
                    f"the {rows} rows of {name}: change hw.devices or the model's size, or use parallel=ddp."
                )

    def project(self, tokens: Tensor, weight: Tensor, training: bool) -> Tensor:
        return _Product.apply(
            tokens, weight, self.activations != "float", self.activations == "stochastic" and training
        )

    def export(self, model: LanguageModel, weights: Weights) -> tuple[Weights | None, str]:
        note = "The projections hold this run's int8 weights times their scales"
        return weights, note + ("." if self.activations == "float" else "; the export does not round their inputs.")


def _int8_rows(weight: Tensor) -> Int8Rows:
    # A model that is loaded for evaluation has the checkpoint's floats, which stand for the same codes.
    return Int8Rows(weight.codes, weight.scales) if isinstance(weight, Int8Tensor) else quantize_rows(weight)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, in_int8: bool, stochastic: bool) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        if in_int8:
            return int8_product(quantize_rows(tokens, stochastic), _int8_rows(weight), tokens.dtype)
        return tokens @ _int8_rows(weight).dequantize().to(tokens.dtype).T

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weight = ctx.saved_tensors
        of_tokens = upstream @ _int8_rows(weight).dequantize().to(upstream.dtype)
        return of_tokens, (upstream.T @ tokens).to(weight.dtype), None, None
