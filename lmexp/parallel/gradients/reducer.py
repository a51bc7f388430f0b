"""The all-reduce of gradients, as DDP does it."""

from collections.abc import Iterable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from lmexp.parallel.gradients.unused import zero_gradient
from lmexp.shards import local

BUCKET_BYTES = 25 * 2**20


class GradientReducer:
    """Adds up the gradients of parameters that several ranks hold, in buckets, during the last backward pass.

    torch's DistributedDataParallel fails inside a pipeline stage, and it regroups its buckets after the first
    step, which changes the order of the sums: a resumed run would not repeat the bits of an uninterrupted one.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        group: dist.ProcessGroup,
        dtype: torch.dtype | None = None,
        averages: bool = False,
    ) -> None:
        self.group, self.dtype, self.averages = group, dtype, averages
        self.buckets: list[list[Tensor]] = []
        room = -1
        for parameter in reversed([each for each in parameters if each.requires_grad]):
            size = local(parameter).numel() * parameter.element_size()
            if size > room:
                self.buckets.append([])
                room = BUCKET_BYTES
            self.buckets[-1].append(parameter)
            room -= size
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, len(self.buckets) - 1))
        self.awaited: list[int] = []  # gradients per bucket; empty outside the last backward pass
        self.sent: list[tuple[Tensor, dist.Work]] = []

    def overlap_next_backward(self) -> None:
        self.awaited = [len(bucket) for bucket in self.buckets]

    def finish(self) -> None:
        while len(self.sent) < len(self.buckets):
            self._send_next()
        for bucket, (flat, work) in zip(self.buckets, self.sent, strict=True):
            work.wait()
            if self.averages:
                flat /= self.group.size()
            gradients = [local(parameter.grad) for parameter in bucket]
            parts = flat.split([gradient.numel() for gradient in gradients])
            torch._foreach_copy_(gradients, [p.view_as(g) for p, g in zip(parts, gradients, strict=True)])
        self.awaited, self.sent = [], []

    def _arrived(self, bucket: int, parameter: Tensor) -> None:
        if self.awaited:
            self.awaited[bucket] -= 1
            # Strictly in order, since every rank must issue the same collectives.
            while len(self.sent) < len(self.buckets) and self.awaited[len(self.sent)] == 0:
                self._send_next()

    def _send_next(self) -> None:
        bucket = self.buckets[len(self.sent)]
        for parameter in bucket:
            if parameter.grad is None:  # unused by this rank's rows, though perhaps not by the others'
                parameter.grad = zero_gradient(parameter)
        gradients = [local(parameter.grad).flatten() for parameter in bucket]
        # A large one, which has a bucket to itself, is summed where it lies, and copying it back does nothing.
        flat = (torch.cat(gradients) if len(gradients) > 1 else gradients[0]).to(self.dtype)
        self.sent.append((flat, dist.all_reduce(flat, group=self.group, async_op=True)))
