"""Context parallelism in Ulysses' form: a rank has a slice of the tokens, and inside attention a slice of the heads."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from lmexp.contracts import Batch
from lmexp.errors import UserError
from lmexp.models.logits import Logits, targets_ahead
from lmexp.parallel.native.collectives import AllToAll


class SlicedRows:
    """One micro-batch. Implements `models.context.RowSlices`."""

    def __init__(self, mesh: DeviceMesh, batch: Batch) -> None:
        self.mesh, self.length, self.positions = mesh, batch.targets.size(1), batch.positions
        self.targets, self.counted_version = batch.targets, batch.targets._version  # an objective may change them
        self.group, self.ranks, self.rank = mesh.get_group(), mesh.size(), mesh.get_local_rank()

    def own(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.ranks, dim=1)[self.rank].contiguous()

    def own_tokens(self, batch: Batch) -> Batch:
        places = (
            torch.arange(self.length, device=batch.targets.device)[None] if self.positions is None else self.positions
        )
        on_host = None if batch.host_targets is None else self.own(batch.host_targets)
        return Batch(self.own(batch.input_ids), self.own(batch.targets), self.own(places), 0, host_targets=on_host)

    def gathered(self, tokens: Tensor) -> Tensor:
        """Whole rows. Every rank makes its own use of them, so the backward pass sums their gradients."""
        sharded = DTensor.from_local(tokens, self.mesh, [Shard(1)], run_check=False)
        return sharded.full_tensor(grad_placements=[Partial()])

    def attend(self, kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.size(1) % self.ranks:
            raise UserError(
                f"parallel.cp={self.ranks} does not divide the {q.size(1)} heads that context.attend is given."
            )
        if (copies := self.ranks // math.gcd(self.ranks, k.size(1))) > 1:  # so that each rank gets whole KV heads
            k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)
        # As `[ranks, rows, length, features]`, so that heads of any size travel together.
        by_rank = [each.unflatten(1, (self.ranks, -1)).permute(1, 0, 3, 2, 4).flatten(3) for each in (q, k, v)]
        slices = AllToAll.apply(torch.cat(by_rank, dim=3), self.group, None, None)
        rows = slices.movedim(0, 1).flatten(1, 2).split([each.size(3) for each in by_rank], dim=2)
        heads = [
            each.unflatten(2, (-1, own.size(3))).transpose(1, 2) for each, own in zip(rows, (q, k, v), strict=True)
        ]
        mixed = kernel(*heads).unflatten(2, (self.ranks, -1)).movedim(2, 0)
        return AllToAll.apply(mixed, self.group, None, None).movedim(0, 1).flatten(1, 2)

    def with_earlier(self, values: Tensor, count: int) -> Tensor:
        """Only each slice's last tokens travel."""
        sent = min(count, values.size(1))
        ends = torch.cat(
            [values.new_zeros(len(values), count, *values.shape[2:]), self.gathered(values[:, -sent:].contiguous())], 1
        )
        return torch.cat([ends[:, self.rank * sent :][:, :count], values], dim=1)

    def sum(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, group=self.group)
        return values

    def whole_logits(self, logits: Logits) -> "GatheredLogits":
        return GatheredLogits(logits, self)


@dataclass
class GatheredLogits:
    """An objective is shown whole rows of values, each of which the rank that has its token has found."""

    logits: Logits
    rows: SlicedRows

    @property
    def features(self) -> Tensor:
        return self.rows.gathered(self.logits.features)

    @property
    def targets(self) -> Tensor:
        return self.rows.targets

    def map(self, function: Callable[..., Mapping[str, Tensor]], *per_token: Tensor) -> dict[str, Tensor]:
        values = self.logits.map(function, *map(self.rows.own, per_token))
        return {name: self.rows.gathered(each) for name, each in values.items()}

    def log_probabilities(self, features: Tensor | None = None, ahead: int = 0) -> Tensor:
        own = self.logits.features if features is None else self.rows.own(features)
        targets = self.rows.own(targets_ahead(self.targets, self.rows.positions, ahead))
        most = self.logits.most_targets if self.targets._version == self.rows.counted_version else None
        if most is not None:
            most += ahead * len(targets)  # which may come from the next slice
        return self.rows.gathered(self.logits.of(own, targets, most).log_probabilities())

    # These are only added up, so a rank's own sum stands for each of the others', and nothing travels.

    def cross_entropy(self) -> Tensor:
        return self.logits.cross_entropy() * self.rows.ranks

    def sums(self, token_losses: Callable[..., Mapping[str, Tensor]]) -> dict[str, Tensor]:
        return {name: each * self.rows.ranks for name, each in self.logits.sums(token_losses).items()}

    def with_z_loss(self, weight: float) -> dict[str, Tensor]:
        return {name: each * self.rows.ranks for name, each in self.logits.with_z_loss(weight).items()}
