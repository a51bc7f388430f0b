"""FSDP's two collectives for a CPU, as direct messages.

gloo's own gathers through a second buffer, and reduce-scatters by copying and all-reducing the whole tensor.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter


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
