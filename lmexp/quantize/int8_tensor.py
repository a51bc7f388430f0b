"""A matrix that autograd and FSDP take for a float one, though it holds only int8 codes and row scales."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lmexp.quantize.rows import Int8Rows, quantize_rows
from lmexp.shards import QuantizedTensor

aten = torch.ops.aten

ALIASES = (aten.detach.default, aten.alias.default, aten.view.default, aten.as_strided.default)
ON_BOTH_PARTS = (aten.clone.default, aten._pin_memory.default)
ALLOCATIONS = (aten._to_copy.default, aten.empty_like.default)


class Int8Tensor(QuantizedTensor):
    """`dtype` is only that of its gradient. Copying floats into it rounds them to nearest.

    torchao's class of the same kind has scales in that dtype, which bf16 rounds again at every update, and it
    rounds initial and restored weights stochastically.
    """

    codes: Tensor
    scales: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Int8Tensor], codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Int8Tensor:
        return Tensor._make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)

    def __init__(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
        self.codes, self.scales = codes, scales

    @classmethod
    def zeros(cls, shape: Any, dtype: torch.dtype, device: torch.device) -> Int8Tensor:
        return cls(torch.zeros(shape, dtype=torch.int8, device=device), torch.zeros(shape[0], 1, device=device), dtype)

    def dequantize(self) -> Tensor:
        return Int8Rows(self.codes, self.scales).dequantize()

    def store_stochastically(self, values: Tensor, generator: torch.Generator) -> None:
        """How an optimizer writes its result."""
        self._store(quantize_rows(values, stochastic=True, generator=generator))

    def _store(self, source: Int8Rows | Int8Tensor) -> None:
        self.codes.copy_(source.codes)
        self.scales.copy_(source.scales)

    def _map(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Int8Tensor:
        return Int8Tensor(function(self.codes), function(self.scales), dtype or self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *rest = args
        if isinstance(first, cls) and (result := first._in_int8(func, rest, kwargs)) is not None:
            return result
        if func._schema.is_mutable and func is not aten.copy_.default and not getattr(first, "is_meta", False):
            raise NotImplementedError(f"{func} would change only a float copy of an int8 weight.")
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)

    def _in_int8(self, func: Any, rest: list[Any], kwargs: dict[str, Any]) -> Any:
        """The operations that sharding, moving and loading need. None for any other."""
        if func in ALIASES:  # FSDP also keeps a flat view, which it never reads
            return self._map(Tensor.detach)
        if func in ON_BOTH_PARTS or (func is aten.slice.Tensor and rest[0] == 0):
            return self._map(lambda part: func(part, *rest, **kwargs))
        if func in ALLOCATIONS:
            return self._map(lambda part: func(part, **kwargs | {"dtype": part.dtype}), kwargs.get("dtype"))
        if func is aten.split.Tensor and rest[1:] in ([], [0]):
            pairs = zip(self.codes.split(rest[0]), self.scales.split(rest[0]), strict=True)
            return [Int8Tensor(codes, scales, self.dtype) for codes, scales in pairs]
        if func is aten.new_zeros.default and len(rest[0]) == 2:
            return self.zeros(rest[0], self.dtype, self.device)
        if func is aten.is_pinned.default:
            return self.codes.is_pinned()
        if func is aten.copy_.default:
            self._store(rest[0] if isinstance(rest[0], Int8Tensor) else quantize_rows(rest[0].to(self.device)))
            return self
        return None

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scales"], self.dtype

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], dtype: torch.dtype, *sizes: Any) -> Int8Tensor:
        return cls(parts["codes"], parts["scales"], dtype)

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], None]:
        return (self.codes, self.scales), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor, Tensor], metadata: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Int8Tensor, tuple[()]] | None:
        # After the first time, FSDP refills the storage that `out` already shares.
        return (Int8Tensor(*gathered, dtype), ()) if out is None else None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Tensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"
