"""Activation checkpointing of a block: of all of it, or of all but its matrix products and attention."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from lmexp.shards import local

COSTLY = ("mm", "addmm", "_grouped_mm", "_scaled_mm", "_int_mm")
FUSED_ATTENTION = "_scaled_dot_product_"


class Recomputed(nn.Module):
    def forward(self, *inputs: Any, **named: Any) -> Any:
        return checkpoint(super().forward, *inputs, use_reentrant=False, **named)


class SelectivelyRecomputed(nn.Module):
    def forward(self, *inputs: Any, **named: Any) -> Any:
        return call_selectively(super().forward, *inputs, **named)


def call_selectively(forward: Callable, /, *inputs: Any, **named: Any) -> Any:
    """A compiler is left to choose what it saves. Where it gives up on a block, this runs as it is written."""
    if torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled():
        return forward(*inputs, **named)
    kept: dict[Any, Any] = {}
    passes = KeptResults(kept, is_first=True), KeptResults(kept, is_first=False)
    return checkpoint(forward, *inputs, use_reentrant=False, context_fn=lambda: passes, **named)


class KeptResults(TorchDispatchMode):
    """The first pass keeps the costly operators' results, and the recomputation takes them.

    torch's own version also keeps a result that the block then changes in place, and so makes that change twice.
    """

    supports_higher_order_operators = True

    def __init__(self, kept: dict[Any, Any], is_first: bool) -> None:
        super().__init__()
        self.kept, self.is_first, self.calls = kept, is_first, Counter[Any]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or flex attention would run uncompiled

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operator, torch._ops.OpOverload):
            return operator(*args, **kwargs)
        schema, name = operator._schema, operator.overloadpacket.__name__
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        if schema.is_mutable:
            written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
            self._forget([given.get(name) for name in written])
        # To skip an operator that draws random numbers would shift the later draws.
        if schema.is_mutable or given.get("dropout_p") or not (name in COSTLY or name.startswith(FUSED_ATTENTION)):
            return operator(*args, **kwargs)
        call = operator, *(each.shape for each in args if isinstance(each, Tensor))
        self.calls[call] += 1
        if (key := (call, self.calls[call])) in self.kept:
            return self.kept.pop(key)
        result = operator(*args, **kwargs)
        if self.is_first:
            self.kept[key] = tree_map_only(Tensor, Tensor.detach, result)
        return result

    def _forget(self, changed: list[Any]) -> None:
        def storages(values: Any) -> set[int]:
            return {local(each).untyped_storage()._cdata for each in tree_leaves(values) if isinstance(each, Tensor)}

        written = storages(changed)
        for key in [key for key, result in self.kept.items() if storages(result) & written]:
            del self.kept[key]
