"""A pass that repeats itself becomes a CUDA graph, whose kernels the host starts with one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def captures(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(function: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], None], Tensor]:
    """What runs the function's kernels, which have not run yet, and the tensor in which they leave its result."""
    graph = torch.cuda.CUDAGraph()
    # A loader or a save may be using the device in another thread.
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=_stream(device), capture_error_mode="thread_local"):
        result = function()
    return graph.replay, result


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """torch's default is on the first device that captured, where another device's graph would stay empty."""
    return torch.cuda.Stream(device)


class Replayer:
    """Calls a function of tensors with rows first, and replays it once two calls have done just the same.

    A replay runs no Python, and reads the addresses that the capture read. So what the function keeps from call to
    call must change in place. Code that does otherwise, or waits for the device, goes on being called.
    """

    def __init__(self) -> None:
        self.repeats: bool | None = None
        self.place: Tensor | None = None

    def __call__(self, function: Callable[..., Any], place: Tensor, *given: Tensor) -> Any:
        """`place` is one of the kept tensors, which all move when it does. Until then, rows may only get fewer."""
        if self.repeats is False:
            return function(*given)
        if self.place is None or self.place.data_ptr() != place.data_ptr():
            self.place, self.inputs = place, [each.clone() for each in given]
            self.graph: tuple[Callable[[], None], Tensor] | None = None
            self.warm_rows = 0
        if self.graph is None and self.warm_rows != len(given[0]):
            self.warm_rows, self.watched = len(given[0]), list[Any]()
            return function(*given)  # it loads and tunes the kernels for these shapes, which a capture cannot
        inputs = [own[: len(new)].copy_(new) for own, new in zip(self.inputs, given, strict=True)]
        if self.repeats is None:
            return self._watch(function, inputs)
        self.graph = replay, result = self.graph or capture(lambda: function(*inputs), place.device)
        replay()
        return result[: len(given[0])]

    def _watch(self, function: Callable[..., Any], inputs: list[Tensor]) -> Any:
        with _noting_waits(inputs[0].device) as waits, _Calls(inputs[0].device) as calls:
            result = function(*inputs)
        if waits or calls.needs_the_host:
            self.repeats = False
        elif self.watched:
            self.repeats = self.watched == calls.seen
        self.watched = calls.seen
        return result


class _Calls(TorchDispatchMode):
    """Each operator with its arguments, and the address of each tensor that was there before."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.needs_the_host = device, False
        self.seen: list[Any] = []
        self.made: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if set(types) - {Tensor}:  # a subclass first turns it into operators on plain tensors
            return NotImplemented
        given = tree_leaves((args, kwargs))
        self.seen.append((operator, *map(self._described, given)))
        result = operator(*args, **kwargs or {})
        read, written = ([each for each in side if isinstance(each, Tensor)] for side in (given, tree_leaves(result)))
        self.made |= set(map(_address, written)) - set(map(_address, read))
        # Attention returns its seeds on the host, so only a first result counts.
        self.needs_the_host |= any(each.device != self.device for each in read + written[:1])
        self.needs_the_host |= bool(WAITS.intersection(getattr(operator, "tags", WAITS))) and not _indexes(
            operator, read
        )
        return result

    def _described(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.shape, value.stride(), value.storage_offset(), _address(value) in self.made or _address(value)


def _indexes(operator: Any, read: list[Tensor]) -> bool:
    """Only a mask makes the shape of that result depend on values."""
    return operator is torch.ops.aten.index.Tensor and all(each.dtype != torch.bool for each in read[1:])


def _address(values: Tensor) -> int:
    return values.untyped_storage().data_ptr()


@contextmanager
def _noting_waits(device: torch.device) -> Iterator[list[Any]]:
    """Those inside an operator too, which would break a capture."""
    waits: list[Any] = []
    if device.type != "cuda":
        yield waits
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits += [each for each in caught or () if "called a synchronizing" in str(each.message)]
