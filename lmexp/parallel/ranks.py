"""This process's place on the grid, and its process groups."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from lmexp.contracts import Share
from lmexp.parallel.layout import Grid

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

AXES = ("replica", "pipeline", "replicate", "shard", "tensor")


class Ranks:
    """Making a group is a collective, so all ranks must ask for the same groups in the same order.

    NCCL makes a group's communicator at its first use, which stalls every member and takes device memory. So a
    set of ranks gets one group, and uses it at once, before activations have taken that memory.
    """

    def __init__(self, grid: Grid, device: torch.device) -> None:
        self.grid, self.device = grid, device
        shape = (grid.replicas, len(grid.stages), grid.replicate, grid.shard, grid.tensor)
        self.table = torch.arange(grid.processes).view(shape)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        place = (self.table == self.rank).nonzero()[0].tolist()
        self.replica, self.stage, self.replicate, self.shard, self.tensor = place
        self._groups: dict[tuple[int, ...], Any] = {tuple(range(grid.processes)): dist.group.WORLD}

    @property
    def share(self) -> Share:
        """Row i belongs to replica i % replicas, whatever the layout inside the replicas."""
        data_rank = self.replicate * self.grid.shard + self.shard
        return Share(self.replica + self.grid.replicas * data_rank, self.grid.replicas * self.grid.data_ranks)

    @cached_property
    def mesh(self) -> "DeviceMesh":
        """Of this rank's stage, along the axes that weights are cut on."""
        from torch.distributed.device_mesh import DeviceMesh

        sharded = self.grid.zero_stage > 0
        wanted = {"replicate": sharded and self.grid.replicate > 1, "shard": sharded, "tensor": self.grid.tensor > 1}
        axes = tuple(axis for axis in wanted if wanted[axis])
        groups = [self._own_group(self.lines(axis)) for axis in axes]
        table = torch.tensor(self.line(*axes)).view([group.size() for group in groups])
        return DeviceMesh.from_group(groups, self.device.type, table, mesh_dim_names=axes)

    def lines(self, *axes: str) -> list[list[int]]:
        """The sets of ranks that differ only along `axes`."""
        dims = [AXES.index(axis) for axis in axes]
        moved = self.table.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
        return moved.flatten(1).T.tolist()

    def line(self, *axes: str) -> list[int]:
        return next(line for line in self.lines(*axes) if self.rank in line)

    def group(self, *axes: str, host_only: bool = False) -> dist.ProcessGroup | None:
        """This rank's group along `axes`, or None if it would be alone in it."""
        lines = self.lines(*axes)
        return self._own_group(lines, host_only) if len(lines[0]) > 1 else None

    def pipeline_ends(self) -> dist.ProcessGroup | None:
        """The first and last stage, which both hold a tied embedding. None on the stages between."""
        return self._own_group([[line[0], line[-1]] for line in self.lines("pipeline")])

    def new_group(self, ranks: Iterable[int], host_only: bool = False) -> Any:
        """As torch's function of this name, but equal groups are one."""
        members = tuple(sorted(ranks))
        if members not in self._groups:
            self._groups[members] = dist.new_group(list(members))
        if self.rank in members and len(members) > 1 and not host_only:
            dist.all_reduce(torch.zeros(1, device=self.device), group=self._groups[members])
        return self._groups[members]

    def _own_group(self, lines: list[list[int]], host_only: bool = False) -> Any:
        groups = [self.new_group(line, host_only) for line in lines]
        return next((group for line, group in zip(lines, groups, strict=True) if self.rank in line), None)
