"""Split the layers of a meta model's blocks along the tensor axis."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lmexp.models import StagedModel

STYLES = {"column": ColwiseParallel, "row": RowwiseParallel}


def split_layers(model: StagedModel, mesh: DeviceMesh) -> list[nn.Module]:
    """Returns the layers that stay whole but see only this rank's heads, whose gradients must be summed."""
    plan = model.tensor_parallel_plan(mesh.size())
    shared = []
    for block in model.block_modules():
        inputs = SharedInputs(mesh)
        block.forward = inputs.scoped(block.forward)
        for name, layer in block.named_modules():
            if plan.get(name) == "column":
                layer.register_forward_pre_hook(inputs.replicate)
        styles = {name: STYLES[style]() for name, style in plan.items() if style in STYLES}
        parallelize_module(block, mesh, styles, src_data_rank=None)
        shared += [block.get_submodule(name) for name, style in plan.items() if style == "heads"]
    return shared


class SharedInputs:
    """Column layers that are given one tensor, as q, k and v are, get one DTensor of it.

    Autograd then adds up their partial gradients on each rank, and all-reduces the sum once.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.seen: list[tuple[Tensor, DTensor]] = []

    def replicate(self, layer: nn.Module, inputs: tuple) -> tuple:
        hidden = inputs[0]
        if not (torch.is_grad_enabled() and hidden.requires_grad):
            return inputs
        for plain, replicated in self.seen:
            if plain is hidden:
                return (replicated,)
        replicated = DTensor.from_local(hidden, self.mesh, [Replicate()], run_check=False)
        self.seen.append((hidden, replicated))
        return (replicated,)

    def scoped(self, forward: Callable) -> Callable:
        """A block's `forward`, after which nothing is kept. Recomputation leaves it by an exception."""

        def scoped_forward(*args: Any, **kwargs: Any) -> Any:
            try:
                return forward(*args, **kwargs)
            finally:
                self.seen.clear()

        return scoped_forward
