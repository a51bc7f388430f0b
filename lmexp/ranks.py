"""This process among the ranks. A process without a group is the only rank."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from lmexp.errors import RunError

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


def on_one_rank(function: Callable[[], T], group: Any) -> T:
    """A collective: what it returns, or the `RunError` that it raises, on the group's first rank. None is no group."""
    if group is None:
        return function()
    try:
        outcome = function() if group.rank() == 0 else None
    except RunError as error:
        outcome = error  # type: ignore[assignment]
    if isinstance(first := from_all_ranks(outcome, group)[0], RunError):
        raise first
    return cast(T, first)
