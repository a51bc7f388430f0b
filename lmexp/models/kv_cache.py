"""The KV cache of a batch of rows that are being continued."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

SPARE_TOKENS = 64  # by which a layer's cache grows


class KVCache:
    """A pass's rows are padded on the left. While it is entered, a model is given only the tokens that it has not
    seen, and returns only the last one's logits.

    It travels beside `forward`, whose arguments every engine fixes. It is no dataclass, since FSDP would copy that.
    """

    def __init__(self, real: Tensor) -> None:
        self.real = real  # `[rows, keys]`, with this pass's: False for padding
        self.layers: dict[nn.Module, Tensor] = {}  # `[keys or values, rows, heads, room, head size]`
        self.of_transformers: Any = None  # a wrapped model's own

    def extend(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new tokens' keys and values, and return all."""
        length, (rows, heads, new, size) = self.real.size(1), keys.shape
        held = self.layers.get(layer)
        if held is None or held.size(3) < length or held.size(1) < rows:
            larger = keys.new_empty(2, rows, heads, length + SPARE_TOKENS, size)
            if held is not None:
                larger[:, :, :, : held.size(3)] = held
            held = self.layers[layer] = larger
        held[0, :, :, length - new : length], held[1, :, :, length - new : length] = keys, values
        return held[0, :, :, :length], held[1, :, :, :length]

    def visible(self, new: int, window: int | None) -> Tensor:
        """The attention mask of each row's `new` tokens. Padding sees itself, so that its values stay finite."""
        places = torch.arange(self.real.size(1), device=self.real.device)
        behind = places[-new:, None] - places
        return (self.real[:, None, None] & (behind > 0) & (behind < (window or len(places)))) | (behind == 0)

    def add(self, real: Tensor) -> None:
        """Before a pass. If there was one row so far, all now begin with it."""
        self.real = torch.cat([self.real.expand(len(real), -1), real], dim=1)

    def keep_rows(self, rows: Tensor) -> None:
        """Only those that change place are copied."""
        self.real = self.real[rows]
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for layer, held in self.layers.items():
            held[:, moved] = held[:, rows[moved]]
            self.layers[layer] = held[:, : len(rows)]
        if self.of_transformers is not None:
            self.of_transformers.batch_select_indices(rows)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = current_cache.set(self)
        try:
            yield
        finally:
            current_cache.reset(token)


current_cache: ContextVar[KVCache | None] = ContextVar("current_cache", default=None)
