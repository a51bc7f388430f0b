"""Give a sharded meta model its memory and values, never holding more than one block's whole tensors."""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lmexp.contracts import SavedState
from lmexp.models import LanguageModel
from lmexp.parallel.groups import ProcessGroups
from lmexp.shards import is_quantized, local, region


def cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to`, leaves buffers as they are."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def materialise_shards(
    model: LanguageModel,
    parameters: Mapping[str, Tensor],
    device: torch.device,
    initial_weight: Callable[[str], Tensor],
    saved: SavedState | None,
    groups: ProcessGroups | None = None,
    after_each: Callable[[Tensor], None] = lambda parameter: None,
) -> None:
    """Give each parameter this rank's part of the saved weight, or else of the initial one."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # a tensor with weak references cannot be swapped
            module._flat_weight_refs = [None] * len(module._flat_weight_refs)
    stored = saved and saved.under("model/")
    new = {name: each for name, each in parameters.items() if not stored or name not in stored.shapes}
    group = groups and groups.group("dp_replicate", "dp_shard", "tp")
    wholes = (
        _in_turns(model, new, initial_weight, group, groups.device) if groups and group else map(initial_weight, new)
    )
    for name, parameter in parameters.items():
        value = torch.empty_like(parameter, device=device)
        is_saved = name not in new  # an adapter's base is not
        part = local(stored.read_like({name: value})[name]) if stored and is_saved else next(wholes)[region(value)]
        local(value).copy_(part)
        # Swapped in place, which keeps tied weights tied.
        torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
        del value, part  # or they would be held beside the next one
        after_each(parameter)


def _in_turns(
    model: LanguageModel,
    parameters: Mapping[str, Tensor],
    initial_weight: Callable[[str], Tensor],
    group: dist.ProcessGroup,
    device: torch.device,
) -> Iterator[Tensor]:
    """The whole initial weights, in order. Each rank draws, reads or encodes one block of a round, and sends it.

    It takes a whole block, since a constructor that sets values has to run once for all of the block's weights.
    """
    block_of: dict[Tensor, object] = {weight: block for block in model.block_modules() for weight in block.parameters()}
    shares = [list(names) for _, names in groupby(parameters, lambda name: block_of.get(parameters[name], name))]
    for first in range(0, len(shares), group.size()):
        by_rank = dict(enumerate(shares[first : first + group.size()]))
        own = {name: initial_weight(name) for name in by_rank.get(group.rank(), ())}
        for rank, name in ((rank, name) for rank, names in by_rank.items() for name in names):
            like = parameters[name]  # which may be quantized from fp32, whatever dtype it shows
            whole = torch.empty(
                like.shape, dtype=torch.float32 if like.is_floating_point() else like.dtype, device=device
            )
            if name in own:
                whole.copy_(own.pop(name).detach())
            dist.broadcast(whole, group=group, group_src=rank)
            yield whole
            del whole


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """FSDP also takes this call as its cue to adopt the parameters' new storage."""
    model._apply(lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.to(device))


def as_saved(weight: Tensor) -> Tensor:
    """An int8 weight is saved as the fp32 values that it stands for, which restore it exactly."""
    if is_quantized(weight):
        return torch.zeros_like(weight, dtype=torch.float32).copy_(weight.detach())
    return weight.detach()
