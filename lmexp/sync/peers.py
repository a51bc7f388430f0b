"""Averages over the ranks that hold the same shards in each replica. Values travel in fp32."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET_ELEMENTS = 2**25


def ring_bytes(elements: float, ranks: int) -> float:
    """What one rank sends in a ring all-reduce."""
    return 2 * (ranks - 1) / ranks * elements * torch.float32.itemsize


@dataclass
class PendingMean:
    """An all-reduce that may still be running."""

    values: Tensor
    work: dist.Work | None = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
            self.work = None
        return self.values

    def offload_if_done(self) -> None:
        if self.work is None or self.work.is_completed():
            self.values = self.wait().cpu()


class Peers:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.count = group.size() if group else 1
        self.bytes_sent = 0.0
        self._started: list[PendingMean] = []

    def start_mean(self, flat: Tensor) -> PendingMean:
        """Start averaging a copy of `flat` in the background."""
        share = flat.float() / self.count
        self.bytes_sent += ring_bytes(share.numel(), self.count)
        if self.group is None or not share.numel():
            return PendingMean(share)
        mean = PendingMean(share, dist.all_reduce(share, group=self.group, async_op=True))
        self._started = [*(earlier for earlier in self._started if earlier.work is not None), mean]
        return mean

    def drain(self) -> None:
        for mean in self._started:
            mean.wait()

    def average_(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by its mean, in few collectives and bounded memory."""
        for bucket in _buckets(tensors):
            mean = self.start_mean(torch.cat([tensor.flatten() for tensor in bucket])).wait()
            for tensor, part in zip(bucket, mean.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(part.view_as(tensor))


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket, elements = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        elements += tensor.numel()
        if elements >= BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
    if bucket:
        yield bucket
