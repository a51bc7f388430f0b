"""Cut a meta model along the shard axis, with FSDP."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from lmexp.models.experts import experts_in
from lmexp.parallel.groups import ProcessGroups
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.train_module import TrainModule


def shard_weights(module: TrainModule, spec: TrainSpec, groups: ProcessGroups, frozen: bool = False) -> None:
    model, dims, precision = module.model, groups.dims, spec.precision
    mesh = groups.mesh[groups.fsdp_axes("dp")]
    model.gathers_with = groups.group("dp_replicate", "dp_shard", host_only=True)
    dtypes = MixedPrecisionPolicy(
        param_dtype=None if frozen else dims.param_dtype or precision.compute,
        reduce_dtype=dims.reduce_dtype or precision.weights,
        cast_forward_inputs=False,  # rotary angles must stay fp32
    )
    offload = CPUOffloadPolicy(pin_memory=spec.hardware.pins_memory) if dims.offload else OffloadPolicy()
    reshard = frozen or dims.regathers_blocks
    scalars = {weight for weight in model.parameters() if not weight.ndim}  # they have no axis to cut
    shard = partial(fully_shard, mesh=mesh, mp_policy=dtypes, offload_policy=offload, ignored_params=scalars)
    for experts in experts_in(model) if dims.ep > 1 and not frozen else []:
        shard(experts, mesh=groups.expert_mesh[groups.fsdp_axes("expert")], reshard_after_forward=reshard)
    for block in model.block_modules():
        shard(block, reshard_after_forward=reshard)
    # Embedding and head form one group, as tied weights must. The backward pass needs it first, so it stays.
    shard(module, reshard_after_forward=frozen)
    if spec.hardware.device_type == "cpu":
        for unit in sharded_units(module):
            unit.set_custom_all_gather(DirectAllGather())
            unit.set_custom_reduce_scatter(DirectReduceScatter())


def sharded_units(module: TrainModule) -> list[Any]:
    """The modules whose weights are gathered together, each before those inside it."""
    return [each for each in module.modules() if isinstance(each, FSDPModule)]


class DirectAllGather(DefaultAllGather):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        slots = output_tensor.chunk(group.size())
        slots[group.rank()].copy_(input_tensor)
        for receiver, sender in _partners(group):
            _swap(input_tensor, receiver, slots[sender], sender, group)


class DirectReduceScatter(DefaultReduceScatter):
    def __call__(  # type: ignore[override]
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        slots = input_tensor.chunk(group.size())
        total = slots[group.rank()]  # FSDP has no further use for its input
        for receiver, sender in _partners(group):
            _swap(slots[receiver], receiver, output_tensor, sender, group)
            total += output_tensor
        torch.div(total, group.size() if op == dist.ReduceOp.AVG else 1, out=output_tensor)


def _partners(group: dist.ProcessGroup) -> Iterator[tuple[int, int]]:
    """Round by round, the rank to send to and the rank to hear from."""
    rank, size = group.rank(), group.size()
    return (((rank + offset) % size, (rank - offset) % size) for offset in range(1, size))


def _swap(outgoing: Tensor, receiver: int, incoming: Tensor, sender: int, group: dist.ProcessGroup) -> None:
    for work in (group.recv([incoming], sender, 0), group.send([outgoing], receiver, 0)):
        work.wait()
