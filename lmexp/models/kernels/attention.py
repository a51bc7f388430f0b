"""Causal attention within documents, by the fastest kernel for the device and config."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lmexp.models.base import compute_dtype
from lmexp.models.kernels.distinct import DistinctTokens
from lmexp.models.kernels.flex import block_mask, flex_attend
from lmexp.models.kernels.fused import ApplyRoPE
from lmexp.models.kernels.strips import LONGEST_STORED, StripAttention, strip_height
from lmexp.models.kv_cache import KVCache

Kernel = Literal["matmul", "sdpa", "flex"]


class AttentionContext(NamedTuple):
    """What the attention of every block shares in one pass."""

    kernel: Kernel
    mask: Any  # in the kernel's own form; None where it is only causal
    rope: tuple[Tensor, Tensor] | None
    first_keys: Tensor | None = None  # of each place, where attention goes by strips
    kv_cache: KVCache | None = None  # while generating
    fuses_gqa: bool = True
    positions: Tensor | None = None  # `[rows or 1, length]`; 0 begins a document
    observe: Callable[[Tensor, Tensor], None] | None = None  # is shown the queries and keys
    window: int | None = None  # the most keys that a query sees
    sliding: Any = None  # the context of the layers that have a window, where others have none
    # Where a rank holds a slice of each row: it is given the kernel, q, k and v, and calls the kernel on whole rows.
    across_slices: Callable[..., Tensor] | None = None
    distinct: DistinctTokens | None = None  # where the blocks are given only those; never beside a part of one's own

    def among(self, distinct: DistinctTokens) -> "AttentionContext":
        rope = self.rope and tuple(
            distinct.of(each[:, 0].expand(*distinct.owners.shape, -1))[None] for each in self.rope
        )
        return self._replace(distinct=distinct, rope=rope, sliding=self.sliding and self.sliding.among(distinct))  # type: ignore[arg-type]

    @property
    def visible(self) -> Tensor:
        """`[rows or 1, 1, queries, keys]`: whether the key is in the query's document and window, and not after it."""
        assert self.positions is not None
        return visible_keys(self.positions, self.window)

    def rotate(self, heads: Tensor) -> Tensor:
        """Apply RoPE, if the model has it, to `[rows, heads, length, head size]`."""
        return heads if self.rope is None else ApplyRoPE.apply(heads, *self.rope)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
        """Causal attention within documents, over `[rows, heads, length, head size]`."""
        if self.observe is not None:
            self.observe(q, k)
        dtype = compute_dtype(v)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        if self.across_slices is not None:
            return self.across_slices(lambda q, k, v: attend(q, k, v, self, dropout), q, k, v)
        return attend(q, k, v, self, dropout)


def attend(q: Tensor, k: Tensor, v: Tensor, context: AttentionContext, dropout: float) -> Tensor:
    """Over `[rows, heads, length, head size]`; `k` and `v` may have fewer heads."""
    group = q.size(1) // k.size(1)
    if context.kernel == "flex":
        return flex_attend(q, k, v, context.mask)
    if context.kernel == "matmul" and not dropout:
        fixed = context.first_keys is None or torch.compiler.is_compiling()  # as a graph's shapes are
        return StripAttention.apply(q, k, v, context.mask, [] if fixed else context.first_keys.tolist())  # type: ignore[union-attr]
    if context.kv_cache is not None and q.size(2) == 1:  # a group's heads pass for queries, so that no key is copied
        mixed = functional.scaled_dot_product_attention(q.reshape(*k.shape[:2], group, -1), k, v, context.mask)
        return mixed.reshape(q.shape)
    # The fused kernels that take a mask do not take groups, and the one that takes anything stores every score.
    if group > 1 and (context.mask is not None or not context.fuses_gqa):
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    return functional.scaled_dot_product_attention(
        q, k, v, context.mask, dropout, is_causal=context.mask is None, enable_gqa=q.size(1) != k.size(1)
    )


def fuses_gqa(hidden: Tensor) -> bool:
    """On a GPU only flash and cuDNN attention take grouped heads, and they need 16 bits and Ampere."""
    if hidden.is_cuda:
        return compute_dtype(hidden).itemsize == 2 and torch.cuda.get_device_capability(hidden.device) >= (8, 0)
    return True


def cpu_kernel(length: int, element_size: int, dropout: float, masked: bool) -> Kernel:
    """SDPA's 16-bit kernels take twice as long there as plain products. It skips nothing that a mask hides, and
    the future only in long rows.
    """
    skips_more = length > strip_height(length, element_size) and (masked or length <= LONGEST_STORED)
    return "matmul" if not dropout and (element_size == 2 or skips_more) else "sdpa"


def first_keys(positions: Tensor | None, window: int | None = None) -> Tensor | None:
    """For masked rows on a CPU: the first key that a query at each place sees, in any of them."""
    if positions is None or not positions.is_cpu:
        return None
    places = torch.arange(positions.size(1))
    beginnings = (places * (positions == 0)).cummax(dim=1).values
    beginnings = beginnings.maximum(places - window + 1) if window else beginnings
    return beginnings.amin(dim=0)


def attention_mask(kernel: Kernel, hidden: Tensor, positions: Tensor | None, window: int | None = None) -> Any:
    if kernel != "flex" and positions is None and window is None:
        return None
    if positions is None:
        positions = torch.arange(hidden.size(1), device=hidden.device)[None]
    return block_mask(positions, window) if kernel == "flex" else dense_mask(positions, compute_dtype(hidden), window)


def dense_mask(positions: Tensor, dtype: torch.dtype, window: int | None = None) -> Tensor:
    """`[rows, 1, length, length]`, to add to the scores."""
    visible = visible_keys(positions, window)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def visible_keys(positions: Tensor, window: int | None = None) -> Tensor:
    documents = (positions == 0).cumsum(dim=1)
    visible = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    return visible.triu(1 - window) if window else visible
