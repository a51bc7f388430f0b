"""What a model keeps from token to token while it generates."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from lmexp.errors import RunError

SPARE_TOKENS = 64  # by which keys and values grow


def to_device(values: list, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Without waiting for the device, as `torch.tensor(..., device=...)` would."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


class Cache:
    """Of a batch of rows that are being continued. They are padded on the left, and a pass has only new tokens.

    A pass changes the tensors in place. With `fixed_shapes` it attends over all the room, so that passes are alike.
    """

    def __init__(self, device: torch.device, fixed_shapes: bool = False) -> None:
        self.fixed_shapes, self.length = fixed_shapes, 0  # the columns in use, with this pass's
        self.filled = torch.zeros(1, 0, dtype=torch.bool, device=device)  # `[rows, room]`: False for padding
        self.end = torch.zeros((), dtype=torch.int64, device=device)  # `length`, for the device to count
        self.held: list[list[Tensor]] = []  # for each call of `extend` or `with_earlier` in a pass, in their order
        self.calls, self.calls_per_pass = 0, 0
        self.states: dict[tuple[nn.Module, int], dict[str, Any]] = defaultdict(dict)  # by part, and place in the order
        self.of_transformers: Any = None  # a wrapped model's own

    @property
    def real(self) -> Tensor:
        """`[rows, keys]`: which of those that `extend` returns are tokens."""
        return self.filled if self.fixed_shapes else self.filled[:, : self.length]

    @property
    def positions(self) -> Tensor:
        return (self.real.cumsum(dim=1) - 1).clamp(min=0)

    def make_room(self, rows: int, new: int) -> None:
        """Before a pass of `new` tokens. If there was one row so far, all now begin with it."""
        if self.length + new > self.filled.size(1) or rows > len(self.filled):
            self._move(rows, self.length, self.length + new + SPARE_TOKENS)
        self.length += new

    def add(self, real: Tensor) -> None:
        """Begins that pass."""
        if self.calls != len(self.held) or self.calls_per_pass not in (0, self.calls):
            raise RunError(
                "The model calls context.attend or previous for some tokens only, which no cache can follow."
            )
        self.calls, self.calls_per_pass = 0, self.calls
        self.columns = self.end + torch.arange(real.size(1), device=real.device)
        self.end += real.size(1)
        self.filled.index_copy_(1, self.columns, real)

    def extend(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Store the new tokens' keys and values, as `[rows, heads, room, head size]`, and return all."""
        room, count = self.filled.size(1), self.real.size(1)
        held = self._next(lambda: [new.new_zeros(*new.shape[:2], room, new.size(3)) for new in (keys, values)])
        return [
            own.index_copy_(2, self.columns, new)[:, :, :count] for own, new in zip(held, (keys, values), strict=True)
        ]

    def with_earlier(self, values: Tensor, count: int) -> Tensor:
        """The new tokens' values, after those of the `count` tokens before them."""
        (earlier,) = self._next(lambda: [values.new_zeros(len(values), count, *values.shape[2:])])
        joined = torch.cat([earlier, values], dim=1)
        earlier.copy_(joined[:, -count:])
        return joined

    def visible(self, window: int | None) -> Tensor:
        """The attention mask of this pass's tokens. Padding sees itself, so that its values stay finite."""
        places, own = torch.arange(self.real.size(1), device=self.real.device), self.columns[:, None]
        earlier = (places < own) & (places > own - (window or len(places)))
        return (self.real[:, None, None] & earlier) | (places == own)

    def keep_rows(self, kept: list[int]) -> None:
        """Unless some are repeated, in place: only those that change place are copied."""
        rows = to_device(kept, self.filled.device)
        moved = to_device([place for place, row in enumerate(kept) if place != row], self.filled.device)

        def keep(values: Tensor) -> Tensor:
            if len(rows) > len(values):
                return values[rows]
            values[moved] = values[rows[moved]]
            return values[: len(rows)]

        self.filled = keep(self.filled)
        for held in self.held:
            held[:] = map(keep, held)
        for state in self.states.values():
            state |= tree_map_only(Tensor, lambda each: each[rows], state)
        if self.of_transformers is not None:
            self.of_transformers.batch_select_indices(rows)

    def join(self, other: "Cache", length: int) -> None:
        """Take its rows after these, with the last `length` columns of both. Neither may have `states`."""
        for cache in (self, other):
            cache._move(len(cache.filled), length, length + SPARE_TOKENS)
        self.filled = torch.cat([self.filled, other.filled])
        for ours, theirs in zip(self.held, other.held, strict=True):
            ours[:], theirs[:] = map(torch.cat, zip(ours, theirs, strict=True)), []

    def _move(self, rows: int, length: int, room: int) -> None:
        """To new tensors, a layer at a time, that begin with the last `length` columns."""
        left = length - self.length
        sides = (left, room - left - self.filled.size(1))
        self.filled, self.length = functional.pad(self.filled.expand(rows, -1), sides), length
        self.end.fill_(length)
        for held in self.held:
            if len(held) == 2:  # keys and values
                held[:] = (functional.pad(each.expand(rows, -1, -1, -1), (0, 0, *sides)) for each in held)

    def _next(self, empty: Callable[[], list[Tensor]]) -> list[Tensor]:
        if self.calls == len(self.held):
            self.held.append(empty())
        self.calls += 1
        return self.held[self.calls - 1]
