"""Split a weight's entries into random groups that every replica and layout derives for itself."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from lmexp.contracts import derive_seed
from lmexp.shards import local, region


class Partition:
    """Each run of `groups` consecutive entries is dealt out to the groups, starting from a random one.

    Unlike a full shuffle, this finds a group in time proportional to its size and keeps shards' loads even.
    A round is `groups` exchanges, after which the starts are drawn again.
    """

    def __init__(self, weight: Tensor, groups: int, seed: int) -> None:
        self.shape = torch.Size(weight.shape or (1,))
        self.region = region(weight) or (slice(0, 1),)
        self.groups = max(1, min(groups, self.shape.numel()))
        self.seed, self.device = seed, local(weight).device
        row = math.prod(self.shape[1:])
        self.first, self.end = self.region[0].start * row, self.region[0].stop * row
        self.runs = slice(self.first // self.groups, math.ceil(self.end / self.groups))
        self.spans = _spans(self.shape, self.region)
        self._starts = lru_cache(2)(self._draw_starts)  # one round is being sent while another is applied

    def round_of(self, exchange: int) -> int:
        return exchange // self.groups

    def indices(self, exchange: int) -> Tensor:
        """The entries of an exchange (counted from 0), as flat indices into this rank's shard."""
        if self.first == self.end:
            return torch.empty(0, dtype=torch.int64, device=self.device)
        starts, on_host = self._starts(self.round_of(exchange))
        runs = torch.arange(self.runs.start, self.runs.stop, device=self.device)
        flat = ((starts + exchange) % self.groups).add_(runs, alpha=self.groups)
        # How many of them are ours is worked out on the host, which spares a wait for the device.
        offsets = (on_host + exchange) % self.groups
        begins, ends = self.spans // self.groups + (offsets < self.spans % self.groups)
        count = int((ends - begins).sum())
        if len(begins) == 1:
            return flat[int(begins) - self.runs.start :][:count] - int(self.spans[0])
        index, ours = torch.zeros_like(flat), torch.ones_like(flat, dtype=torch.bool)
        for dimension, side in enumerate(self.region):
            place = flat // self.shape[dimension + 1 :].numel()
            place = (place % self.shape[dimension] if dimension else place) - side.start
            ours &= (place >= 0) & (place < side.stop - side.start)
            index = index * (side.stop - side.start) + place
        return index[ours.nonzero_static(size=count)[:, 0]]

    def _draw_starts(self, round_: int) -> tuple[Tensor, Tensor]:
        """Those of our runs on the device, and on the host those of the runs in which a span begins or ends."""
        generator = torch.Generator().manual_seed(derive_seed(self.seed, round_))
        all_runs = math.ceil(self.shape.numel() / self.groups)
        starts = torch.randint(self.groups, (all_runs,), generator=generator)
        at_bounds = starts[(self.spans // self.groups).clamp(max=all_runs - 1)]
        return starts[self.runs].to(self.device, copy=True, non_blocking=True), at_bounds


def _spans(shape: torch.Size, where: tuple[slice, ...]) -> Tensor:
    """The beginnings and ends of a shard's stretches in the flat weight: one a row, if its columns are cut."""
    last_cut = max((dimension for dimension, side in enumerate(where) if side != slice(0, shape[dimension])), default=0)
    rows = torch.zeros(1, dtype=torch.int64)
    for side, size in zip(where[:last_cut], shape[1:], strict=False):
        rows = ((rows[:, None] + torch.arange(side.start, side.stop)) * size).flatten()
    return torch.stack([rows + where[last_cut].start, rows + where[last_cut].stop]) * shape[last_cut + 1 :].numel()
