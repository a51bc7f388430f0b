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
        self._starts = lru_cache(2)(self._draw_starts)  # one round is being sent while another is applied

    def round_of(self, exchange: int) -> int:
        return exchange // self.groups

    def indices(self, exchange: int) -> Tensor:
        """The entries of an exchange (counted from 0), as flat indices into this rank's shard."""
        if self.first == self.end:
            return torch.empty(0, dtype=torch.int64, device=self.device)
        starts, (first_start, last_start) = self._starts(self.round_of(exchange))
        runs = torch.arange(self.runs.start, self.runs.stop, device=self.device)
        flat = ((starts + exchange) % self.groups).add_(runs, alpha=self.groups)
        # Only the outer runs can reach beyond our rows. Checking them here spares a wait for the device.
        before = self.runs.start * self.groups + (first_start + exchange) % self.groups < self.first
        beyond = (self.runs.stop - 1) * self.groups + (last_start + exchange) % self.groups >= self.end
        return self._within_columns(flat[int(before) : len(flat) - beyond] - self.first)

    def _draw_starts(self, round_: int) -> tuple[Tensor, list[int]]:
        generator = torch.Generator().manual_seed(derive_seed(self.seed, round_))
        all_runs = math.ceil(self.shape.numel() / self.groups)
        starts = torch.randint(self.groups, (all_runs,), generator=generator)[self.runs]
        return starts.to(self.device, copy=True), starts[[0, -1]].tolist()

    def _within_columns(self, flat: Tensor) -> Tensor:
        """From indices into whole rows to indices into the part of them that tensor parallelism leaves us."""
        for dimension in range(1, len(self.shape)):
            side, size = self.region[dimension], self.shape[dimension]
            if side != slice(0, size):
                inner = math.prod(self.shape[dimension + 1 :])
                outer, offset = flat // (size * inner), flat % (size * inner) - side.start * inner
                kept = (side.stop - side.start) * inner
                flat = (outer * kept + offset)[(offset >= 0) & (offset < kept)]
        return flat
