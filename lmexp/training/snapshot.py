"""Copy the training state to host memory, each part of it on only one of the ranks that hold it."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lmexp.ranks import from_all_ranks, own_rank
from lmexp.shards import local, region

Part = tuple[str, str]  # an entry's name, and where in it a shard lies


def snapshot(state: Mapping[str, Any], group: dist.ProcessGroup | None) -> dict[str, Any]:
    """A collective: the entries that this rank is to write, which training can no longer change."""
    sizes = dict(_part_and_bytes(name, value) for name, value in state.items())
    writers, rank = choose_writers(from_all_ranks(sizes, group)), own_rank()
    return {name: _host_copy(state[name]) for name, where in sizes if writers[name, where] == rank}


def choose_writers(bytes_by_rank: list[dict[Part, int]]) -> dict[Part, int]:
    """Largest first, each part goes to whichever of its holders has the least to write."""
    holders: dict[Part, list[int]] = defaultdict(list)
    for rank, held in enumerate(bytes_by_rank):
        for part in held:
            holders[part].append(rank)
    sizes = {part: bytes_by_rank[ranks[0]][part] for part, ranks in holders.items()}
    writers, load = {}, [0] * len(bytes_by_rank)
    for part in sorted(sizes, key=sizes.__getitem__, reverse=True):
        writers[part] = writer = min(holders[part], key=load.__getitem__)
        load[writer] += sizes[part]
    return writers


def _part_and_bytes(name: str, value: Any) -> tuple[Part, int]:
    return ((name, str(region(value))), local(value).nbytes) if isinstance(value, Tensor) else ((name, ""), 0)


def _host_copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
