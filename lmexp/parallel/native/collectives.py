"""Collectives that gradients flow through. "Whole" is a tensor that is equal on all ranks, as its gradient is."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard


def summed(part: Tensor, mesh: DeviceMesh) -> Tensor:
    """The whole sum of the ranks' parts."""
    return DTensor.from_local(part, mesh, [Partial()], run_check=False).full_tensor()


def shared_out(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    """The same values, for each rank to make its own use of. The backward pass sums their gradients."""
    return DTensor.from_local(whole, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


def gathered(tokens: Tensor, mesh: DeviceMesh) -> Tensor:
    """Whole rows, from each rank's slice of them."""
    return DTensor.from_local(tokens, mesh, [Shard(1)], run_check=False).full_tensor()


def sliced(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(whole, mesh, [Replicate()], run_check=False).redistribute(mesh, [Shard(1)]).to_local()


class AllToAll(torch.autograd.Function):
    """Along the first axis, in equal parts unless their sizes are given."""

    @staticmethod
    def forward(ctx: Any, outgoing: Tensor, group: Any, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        return _all_to_all(outgoing, group, sent, received)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(upstream, ctx.group, ctx.received, ctx.sent), None, None, None


def _all_to_all(outgoing: Tensor, group: Any, sent: list[int] | None, received: list[int] | None) -> Tensor:
    incoming = outgoing.new_empty(len(outgoing) if received is None else sum(received), *outgoing.shape[1:])
    dist.all_to_all_single(incoming, outgoing.contiguous(), received, sent, group=group)
    return incoming
