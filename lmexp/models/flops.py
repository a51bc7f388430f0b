"""Count the products of a forward pass, and those that its backward pass would add."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "mv", "addmv", "_grouped_mm")
LARGEST_COPY = 2**18  # elements of a weight; what is made from a larger one takes no memory either
MASKING = -1e3  # a score below this hides a key


def declares_flops(part: nn.Module) -> bool:
    return callable(getattr(part, "flops_per_token", None))


def hollow(like: Tensor) -> Tensor:
    return torch.ones((), dtype=like.dtype).expand(like.shape)


def _is_hollow(values: Any) -> bool:
    return isinstance(values, Tensor) and values.numel() > 1 and values.untyped_storage().nbytes() == values.itemsize


def _made_up(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Different for each token, so that routers spread them, and positive, so that only a mask gives a zero."""
    return torch.empty(shape, dtype=dtype).copy_(
        (torch.rand(sum(shape) + 1) + 0.01).as_strided(shape, [1] * len(shape))
    )


def _learns(values: Any) -> bool:
    """Whether it will get a gradient. Inside a `torch.autograd.Function`, torch does not keep track of that."""
    is_recorded = torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()
    return isinstance(values, Tensor) and is_recorded and (values.requires_grad or hasattr(values, "in_function"))


def _mean_keys(length: int, window: float) -> float:
    most = min(window, length)
    return most - most * (most - 1) / 2 / length


class FlopCounter(TorchDispatchMode):
    def __init__(self, length: int, seq_len: int, windows: Mapping[nn.Module, int | None], is_hollow: bool) -> None:
        super().__init__()
        self.length, self.seq_len, self.windows, self.is_hollow = length, seq_len, windows, is_hollow
        self.entered: list[tuple[int, float]] = []  # for each running part, the counts when it began
        self.window: int | None = None  # of the running block, which may be longer than the traced row
        self.flops: list[float] = []  # of each product
        self.forward_flops = 0.0
        self.scores: list[tuple[int, int]] = []  # the place in `flops` and the size of what may be attention's scores

    def enter(self, part: nn.Module, inputs: Any) -> None:
        self.entered.append((len(self.flops), self.forward_flops))
        self.window = self.windows.get(part, self.window)

    def leave(self, part: Any, inputs: Any, output: Any) -> None:
        first, before = self.entered.pop()
        if declares_flops(part):
            whole = 3 * (self.forward_flops - before)
            trained = sum(self.flops[first:]) / whole if whole else 1  # less than 1 if it has frozen matrices
            self.flops[first:], self.scores = [trained * part.flops_per_token(self.seq_len) * self.length], []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._result(func, args, kwargs or {})
        if not torch.is_grad_enabled() and func is not aten.detach.default and any(map(_learns, tree_leaves(args))):
            tree_map_only(Tensor, lambda each: setattr(each, "in_function", True), result)
        return result

    def _result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, first = func.overloadpacket.__name__, args[0] if args else None
        if name in PRODUCTS:
            left, right = args[1:3] if "add" in name else args[:2]
            if left.is_floating_point() and "out" not in kwargs:
                made_up = self._product(left, right)
                return made_up if self.is_hollow else func(*args, **kwargs)
        if name == "embedding" and self.is_hollow:
            return _made_up((*args[1].shape, args[0].size(1)), args[0].dtype)
        if name == "bernoulli_":  # dropout saves no work
            return args[0].fill_(1)
        if name == "_softmax":  # nor does a weight that is only small
            args = (args[0].clamp(-20, 20).where(args[0] > MASKING, args[0]), *args[1:])
        if _is_hollow(first) and func._schema.is_mutable:
            return first
        if _is_hollow(first) and args[0].numel() > LARGEST_COPY and not func.is_view:
            on_meta = tree_map_only(Tensor, lambda each: torch.empty_like(each, device="meta"), args)
            return tree_map_only(
                Tensor, hollow, func(*on_meta, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            )
        result = func(*args, **kwargs)
        if name == "convolution":
            is_transposed = args[6]
            self._count(2 * (args[0] if is_transposed else result).numel() * math.prod(args[1].shape[1:]), *args[:2])
        return result

    def _count(self, flops: float, left: Tensor, right: Tensor) -> None:
        """The gradient of each operand is one more such product."""
        self.forward_flops += flops
        self.flops.append(flops * (1 + _learns(left) + _learns(right)))

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        shape = (*left.shape[:-1], *right.shape[1:][-1:])
        self._count(2 * math.prod(shape) * left.size(-1), left, right)
        if not (_is_hollow(left) or _is_hollow(right)):
            if left.ndim == 2 and left.size(1) <= self.length and math.prod(shape) > LARGEST_COPY:
                return hollow(left.new_empty(shape, device="meta"))  # a weight's gradient, in a fused loss
            if left.ndim == 3 and not self._weighs_keys(left):
                self.scores.append((len(self.flops) - 1, math.prod(shape)))
        return _made_up(shape, left.dtype)

    def _weighs_keys(self, weights: Tensor) -> bool:
        """If they are attention's, this product and that of their scores count only the keys that are visible."""
        places = [place for place, size in self.scores if size == weights.numel()]
        if not places or weights.size(1) % self.length or weights.size(2) < self.length or weights.all():
            return False
        seen = weights.count_nonzero(dim=-1)
        # Of a mask that hides nothing in a short row, only the block can tell how far it reaches.
        reach = most if 0 < (most := int(seen.max())) < self.length else max(self.window or math.inf, self.length)
        longer = _mean_keys(self.seq_len, reach) / _mean_keys(self.length, reach)
        for place in (*places, -1):
            self.flops[place] *= int(seen.sum()) / weights.numel() * longer
        self.scores = []
        return True
