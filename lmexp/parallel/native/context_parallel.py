"""Context parallelism in Ulysses' form: a rank has a slice of the tokens, and inside attention a slice of the heads."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lmexp.contracts import Logits
from lmexp.parallel.native.collectives import AllToAll, gathered


class SlicedRows:
    """One micro-batch. Implements `auxiliary.RowSlices`."""

    def __init__(self, mesh: DeviceMesh, length: int, positions: Tensor | None) -> None:
        self.mesh, self.length, self.positions = mesh, length, positions
        self.group, self.ranks, self.rank = mesh.get_group(), mesh.size(), mesh.get_local_rank()

    def own(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.ranks, dim=1)[self.rank].contiguous()

    def attend(self, kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if (copies := self.ranks // math.gcd(self.ranks, k.size(1))) > 1:  # so that each rank gets whole KV heads
            k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)
        by_rank = [each.unflatten(1, (self.ranks, -1)).movedim(1, 0) for each in (q, k, v)]
        slices = AllToAll.apply(torch.cat(by_rank, dim=2), self.group, None, None)
        heads = slices.movedim(0, 2).flatten(2, 3).split([each.size(2) for each in by_rank], dim=1)
        mixed = kernel(*heads).unflatten(2, (self.ranks, -1)).movedim(2, 0)
        return AllToAll.apply(mixed, self.group, None, None).movedim(0, 1).flatten(1, 2)

    def sum(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, group=self.group)
        return values

    def whole_logits(self, logits: Logits) -> Logits:
        return GatheredLogits(logits, self)


@dataclass
class GatheredLogits:
    """An objective is shown whole rows of values, each of which the rank that has its token has found."""

    logits: Logits
    rows: SlicedRows

    def map(self, function: Callable[..., Mapping[str, Tensor]], *per_token: Tensor) -> dict[str, Tensor]:
        values = self.logits.map(function, *map(self.rows.own, per_token))
        return {name: gathered(each, self.rows.mesh) for name, each in values.items()}

    def log_probabilities(self) -> Tensor:
        return gathered(self.logits.log_probabilities(), self.rows.mesh)
