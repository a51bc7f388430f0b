"""This process's coordinates along each dimension of parallelism, and its process groups."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from lmexp.contracts import Share
from lmexp.parallel.dims import ParallelDims
from lmexp.ranks import own_rank

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ProcessGroups:
    """Making a group is a collective, so all ranks must ask for the same groups in the same order.

    NCCL makes a group's communicator at its first use, which stalls every member and takes device memory. So a
    set of ranks gets one group, and uses it at once, before activations have taken that memory.
    """

    def __init__(self, dims: ParallelDims, device: torch.device) -> None:
        self.dims, self.device = dims, device
        expert_copies = dims.dp_size // (dims.expert_shard * dims.ep)
        # Three ways to number the same data-parallel ranks: by their weights, their rows and their experts.
        self.views = [
            {"replica": dims.replicas, "pp": len(dims.stages), **data_parallel, "tp": dims.tp}
            for data_parallel in (
                {"dp_replicate": dims.dp_replicate, "dp_shard": dims.dp_shard},
                {"reader": dims.readers, "cp": dims.cp},
                {"expert_replicate": expert_copies, "expert_shard": dims.expert_shard, "ep": dims.ep},
            )
        ]
        self.rank = own_rank()
        self.replica, self.stage, self.dp_shard_rank, self.reader, self.cp_rank, self.tp_rank = (
            self.ranks_along(axis).index(self.rank) for axis in ("replica", "pp", "dp_shard", "reader", "cp", "tp")
        )
        self.leads_replica = self.rank % (dims.processes // dims.replicas) == 0
        self._groups: dict[tuple[int, ...], Any] = {tuple(range(dims.processes)): dist.group.WORLD}

    @property
    def share(self) -> Share:
        """Row i belongs to replica i % replicas, whatever the layout inside the replicas."""
        return Share(self.replica + self.dims.replicas * self.reader, self.dims.replicas * self.dims.readers)

    @cached_property
    def mesh(self) -> "DeviceMesh":
        """Of this rank's stage, along the axes that weights are cut on."""
        return self.mesh_along(*self.fsdp_axes("dp"), *["tp"] * (self.dims.tp > 1))

    @cached_property
    def expert_mesh(self) -> "DeviceMesh":
        return self.mesh_along(*self.fsdp_axes("expert"), "ep")

    def fsdp_axes(self, kind: str) -> tuple[str, ...]:
        axes = (f"{kind}_replicate", f"{kind}_shard") if self.dims.dp_replicate > 1 else (f"{kind}_shard",)
        return axes if self.dims.zero_stage else ()

    def mesh_along(self, *axes: str) -> "DeviceMesh":
        from torch.distributed.device_mesh import DeviceMesh

        groups = [self._own_group(self.all_ranks_along(axis)) for axis in axes]
        table = torch.tensor(self.ranks_along(*axes)).view([group.size() for group in groups])
        return DeviceMesh.from_group(groups, self.device.type, table, mesh_dim_names=axes)

    def all_ranks_along(self, *axes: str) -> list[list[int]]:
        """The sets of ranks that differ only along `axes`."""
        view = next(each for each in self.views if each.keys() >= set(axes))
        table, dims = torch.arange(self.dims.processes).view(*view.values()), [list(view).index(axis) for axis in axes]
        moved = table.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
        return moved.flatten(1).T.tolist()

    def ranks_along(self, *axes: str) -> list[int]:
        return next(ranks for ranks in self.all_ranks_along(*axes) if self.rank in ranks)

    def group(self, *axes: str, host_only: bool = False) -> dist.ProcessGroup | None:
        """This rank's group along `axes`, or None if it would be alone in it."""
        rank_sets = self.all_ranks_along(*axes)
        return self._own_group(rank_sets, host_only) if len(rank_sets[0]) > 1 else None

    def pipeline_ends(self) -> dist.ProcessGroup | None:
        """The first and last stage, which both hold a tied embedding. None on the stages between."""
        return self._own_group([[ranks[0], ranks[-1]] for ranks in self.all_ranks_along("pp")])

    def new_group(self, ranks: Iterable[int], host_only: bool = False) -> Any:
        """As torch's function of this name, but equal groups are one."""
        members = tuple(sorted(ranks))
        if members not in self._groups:
            self._groups[members] = dist.new_group(list(members))
        if self.rank in members and len(members) > 1 and not host_only:
            dist.all_reduce(torch.zeros(1, device=self.device), group=self._groups[members])
        return self._groups[members]

    def _own_group(self, rank_sets: list[list[int]], host_only: bool = False) -> Any:
        groups = [self.new_group(ranks, host_only) for ranks in rank_sets]
        return next((group for ranks, group in zip(rank_sets, groups, strict=True) if self.rank in ranks), None)
