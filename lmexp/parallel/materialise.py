"""Give a sharded meta model its memory and values, never holding more than one whole tensor."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from lmexp.contracts import SavedState
from lmexp.shards import local, region


def cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to`, leaves buffers as they are."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def allocate(model: nn.Module, parameter_device: torch.device, buffer_device: torch.device) -> None:
    for parameter in model.parameters():
        # Swapped in place, which keeps tied weights tied.
        empty = nn.Parameter(torch.empty_like(parameter, device=parameter_device), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, empty)
    # FSDP also takes this call as its cue to adopt the new storage.
    model._apply(lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.to(buffer_device))


def fill(weights: Mapping[str, Tensor], whole: Callable[[str], Tensor]) -> None:
    for name, weight in weights.items():
        local(weight).copy_(whole(name)[region(weight)])


def as_saved(weight: Tensor) -> Tensor:
    """An int8 weight is saved as the fp32 values that it stands for, which restore it exactly."""
    if hasattr(local(weight), "codes"):
        return torch.zeros_like(weight, dtype=torch.float32).copy_(weight.detach())
    return weight.detach()


def restore(weights: Mapping[str, Tensor], saved: SavedState) -> None:
    for name, weight in weights.items():
        local(weight).copy_(local(saved.read_like({name: weight})[name]))
