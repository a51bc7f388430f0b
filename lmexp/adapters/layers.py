"""A linear layer whose weight is frozen, perhaps packed, and perhaps has a low-rank update beside it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lmexp.adapters.formats import Format
from lmexp.models import GroupedLinear, compute_dtype
from lmexp.shards import is_distributed


class Packed(nn.Module):
    """Mixed into a linear layer's class. Its weight is the bytes of an `[outputs, inputs]` matrix."""

    format: Format
    weight: Tensor
    bias: Tensor | None
    kept: list[Tensor] | None = None  # while generating, its matrix

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(compute_dtype(inputs))
        if self.kept is None:
            return _with_bias(_frozen_product(inputs, self.weight, self.format, None), self.bias)
        self.kept = self.kept or [_decoded(self.weight, self.format, inputs.size(-1), inputs.dtype)]
        return _with_bias(_product(inputs, self.kept[0], None), self.bias)


class PackedGroups(GroupedLinear):
    """The same for experts."""

    format: Format

    def product(self, tokens: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        def decoded_product(tokens: Tensor) -> Tensor:
            return GroupedLinear.product(self, tokens, self.format.decode(weight, tokens.size(-1)), ends)

        return checkpoint(decoded_product, tokens, use_reentrant=False)


def _frozen_product(inputs: Tensor, weight: Tensor, form: Format | None, update: Tensor | None) -> Tensor:
    """It decodes again in the backward pass, where autograd would keep every layer's floats.

    `update` joins the sum before that is rounded. Added to 16-bit outputs, a small one would be rounded away.
    """
    if not torch.compiler.is_compiling():
        return _FrozenProduct.apply(inputs, weight, form, update)
    # The compiler would merge the two decodings, and keep the result.
    matrix = checkpoint(_decoded, weight, form, inputs.size(-1), inputs.dtype, use_reentrant=False)
    return _product(inputs, matrix, update)


def _decoded(weight: Tensor, form: Format | None, columns: int, dtype: torch.dtype) -> Tensor:
    return (form.decode(weight, columns) if form else weight).to(dtype)


def _product(inputs: Tensor, matrix: Tensor, update: Tensor | None) -> Tensor:
    return functional.linear(inputs, matrix) if update is None else torch.addmm(update, inputs, matrix.T)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, form: Format | None, update: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.form, ctx.columns, ctx.is_updated = form, inputs.size(-1), update is not None
        return _product(inputs, _decoded(weight, form, ctx.columns, inputs.dtype), update)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        matrix = _decoded(ctx.saved_tensors[0], ctx.form, ctx.columns, upstream.dtype)
        return upstream @ matrix, None, None, upstream if ctx.is_updated else None


class LowRank(nn.Module):
    """Mixed in likewise."""

    plain_class: type
    weight: Any
    bias: Tensor | None
    lora_a: nn.Linear
    lora_b: nn.Linear
    lora_scale: float
    lora_dropout: float
    kept: list[Tensor] | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        takes_update = isinstance(self, Packed) or self.plain_class is nn.Linear  # another class may compute anything
        function = self._updated_product if takes_update else self._update
        down, up = self.lora_a.weight, self.lora_b.weight
        outputs = _split(function, inputs, down, up) if is_distributed(inputs) else function(inputs, down, up)
        return _with_bias(outputs, self.bias) if takes_update else super().forward(inputs) + outputs

    def _update(self, inputs: Tensor, down: Tensor, up: Tensor) -> Tensor:
        dropped = functional.dropout(inputs, self.lora_dropout, self.training)
        return functional.linear(functional.linear(dropped, down) * self.lora_scale, up)

    def _updated_product(self, inputs: Tensor, down: Tensor, up: Tensor) -> Tensor:
        tokens = inputs.flatten(0, -2).to(compute_dtype(inputs))
        weight = self.weight.to_local() if is_distributed(self.weight) else self.weight
        form = self.format if isinstance(self, Packed) else None
        if self.kept is None:
            return _frozen_product(tokens, weight, form, self._update(tokens, down, up)).unflatten(0, inputs.shape[:-1])
        # In 16 bits most of a young update would be rounded away, and the replies would be another policy's.
        merges = tokens.dtype == torch.float32
        if not self.kept:
            matrix, down = _decoded(weight, form, tokens.size(-1), tokens.dtype), down * self.lora_scale
            self.kept = [matrix.addmm(up, down)] if merges else [matrix, down.to(tokens.dtype), up.to(tokens.dtype)]
        matrix, *factors = self.kept
        update = None if merges else tokens @ factors[0].T @ factors[1].T
        return _product(tokens, matrix, update).unflatten(0, inputs.shape[:-1])


def _split(function: Callable[..., Tensor], inputs: Any, down: Tensor, up: Tensor) -> Tensor:
    """Each tensor-parallel rank holds both matrices and uses its slice, so no activation travels for them."""
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh = inputs.device_mesh
    ranks, rank = mesh.size(), mesh.get_local_rank()
    if inputs.placements[0].is_replicate():  # a column layer
        outputs = function(inputs.to_local(grad_placements=[Partial()]), down, up.chunk(ranks)[rank])
        return DTensor.from_local(outputs, mesh, [Shard(outputs.ndim - 1)], run_check=False)
    outputs = function(inputs.to_local(), down.chunk(ranks, dim=1)[rank], up)
    return DTensor.from_local(outputs, mesh, [Partial()], run_check=False)


def _with_bias(outputs: Tensor, bias: Tensor | None) -> Tensor:
    return outputs if bias is None else outputs + bias.to(outputs.dtype)


@contextmanager
def with_matrices_kept(model: nn.Module) -> Iterator[None]:
    """For many passes without training. A layer prepares its matrix at first use, when FSDP has gathered it."""
    layers = [layer for layer in model.modules() if isinstance(layer, Packed | LowRank)]
    try:
        for layer in layers:
            layer.kept = []
        yield
    finally:
        for layer in layers:
            del layer.kept  # so that compiled blocks find the layer as it was


@contextmanager
def without_updates(model: nn.Module) -> Iterator[None]:
    """Inside, the model is its adapter's base."""
    scales = {layer: layer.lora_scale for layer in model.modules() if isinstance(layer, LowRank)}
    try:
        for layer in scales:
            layer.lora_scale = 0.0
        yield
    finally:
        for layer, scale in scales.items():
            layer.lora_scale = scale
