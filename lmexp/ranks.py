"""This process among the ranks. A process without a group is the only rank."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def from_all_ranks(value: T, group: Any = None) -> list[T]:
    """A collective: each rank's value, in the order of the ranks."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values
