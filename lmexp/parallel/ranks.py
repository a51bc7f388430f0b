"""This process's place on the grid, and its process groups."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from lmexp.contracts import Share
from lmexp.parallel.layout import Grid

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

AXES = ("replica", "pipeline", "replicate", "shard", "tensor")


class Ranks:
    """Making a group is a collective, so all ranks must ask for the same groups in the same order."""

    def __init__(self, grid: Grid, device_type: str) -> None:
        self.grid, self.device_type = grid, device_type
        shape = (grid.replicas, len(grid.stages), grid.replicate, grid.shard, grid.tensor)
        self.table = torch.arange(grid.processes).view(shape)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        place = (self.table == self.rank).nonzero()[0].tolist()
        self.replica, self.stage, self.replicate, self.shard, self.tensor = place

    @property
    def share(self) -> Share:
        """Row i belongs to replica i % replicas, whatever the layout inside the replicas."""
        data_rank = self.replicate * self.grid.shard + self.shard
        return Share(self.replica + self.grid.replicas * data_rank, self.grid.replicas * self.grid.data_ranks)

    @cached_property
    def mesh(self) -> "DeviceMesh":
        from torch.distributed.device_mesh import init_device_mesh

        return init_device_mesh(self.device_type, tuple(self.table.shape), mesh_dim_names=AXES)

    def lines(self, *axes: str) -> list[list[int]]:
        """The sets of ranks that differ only along `axes`."""
        dims = [AXES.index(axis) for axis in axes]
        moved = self.table.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
        return moved.flatten(1).T.tolist()

    def line(self, axis: str) -> list[int]:
        return next(line for line in self.lines(axis) if self.rank in line)

    def group(self, *axes: str) -> dist.ProcessGroup | None:
        """This rank's group along `axes`, or None if it would be alone in it."""
        return _own_group(self.lines(*axes))

    def pipeline_ends(self) -> dist.ProcessGroup | None:
        """The first and last stage, which both hold a tied embedding. None on the stages between."""
        return _own_group([sorted({line[0], line[-1]}) for line in self.lines("pipeline")])


def _own_group(lines: list[list[int]]) -> dist.ProcessGroup | None:
    return dist.new_subgroups_by_enumeration(lines)[0] if len(lines[0]) > 1 else None
