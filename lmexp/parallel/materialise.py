"""Give a sharded meta model its memory and values, never holding more than one whole tensor."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from lmexp.contracts import SavedState
from lmexp.shards import is_quantized, local, region


def cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to`, leaves buffers as they are."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def materialise_shards(
    model: nn.Module,
    parameters: Mapping[str, Tensor],
    device: torch.device,
    initial_weight: Callable[[str], Tensor],
    saved: SavedState | None,
    after_each: Callable[[Tensor], None] = lambda parameter: None,
) -> None:
    """Give each parameter this rank's part of the saved weight, or else of the initial one."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # a tensor with weak references cannot be swapped
            module._flat_weight_refs = [None] * len(module._flat_weight_refs)
    stored = saved and saved.under("model/")
    saved_names = stored.shapes if stored else {}
    for name, parameter in parameters.items():
        value = torch.empty_like(parameter, device=device)
        is_saved = name in saved_names  # an adapter's base is not
        part = (
            local(stored.read_like({name: value})[name]) if stored and is_saved else initial_weight(name)[region(value)]
        )
        local(value).copy_(part)
        # Swapped in place, which keeps tied weights tied.
        torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
        del value, part  # or they would be held beside the next one
        after_each(parameter)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """FSDP also takes this call as its cue to adopt the parameters' new storage."""
    model._apply(lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.to(device))


def as_saved(weight: Tensor) -> Tensor:
    """An int8 weight is saved as the fp32 values that it stands for, which restore it exactly."""
    if is_quantized(weight):
        return torch.zeros_like(weight, dtype=torch.float32).copy_(weight.detach())
    return weight.detach()
