"""Causal attention within documents, by the fastest kernel for the device and shape."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmexp.models.base import compute_dtype
from lmexp.models.flex import block_mask, flex_attend, flex_runs
from lmexp.models.kernels import AttentionByProducts, RMSNorm, Rotate
from lmexp.models.shape import Shape

Kernel = Literal["products", "sdpa", "flex"]

LONGEST_FOR_PRODUCTS = 512  # beyond this, storing the attention weights costs more than it saves
STRIP = 128  # queries


class Context(NamedTuple):
    """What the attention of every block shares in one pass."""

    kernel: Kernel
    mask: Any  # in the kernel's own form; None for plain causal SDPA
    rotation: tuple[Tensor, Tensor] | None
    first_keys: Tensor | None = None  # of each strip, where attention goes by strips
    cache: dict | None = None  # while generating: each layer's keys and values so far
    fuses_gqa: bool = True


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.dropout = shape.attention_dropout
        self.q = nn.Linear(shape.width, shape.query_width, bias=bool(shape.bias))
        self.k = nn.Linear(shape.width, shape.key_width, bias=bool(shape.bias))
        self.v = nn.Linear(shape.width, shape.key_width, bias=bool(shape.bias))
        self.q_norm = RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else None
        self.out = nn.Linear(shape.query_width, shape.width, bias=shape.bias is True)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        inputs = hidden.to(compute_dtype(hidden))  # once, where autocast would cast and store it three times
        # The head count comes from the output, since tensor parallelism leaves a rank only some heads.
        q, k, v = (
            layer(inputs).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q.to(hidden.dtype)).to(v.dtype), self.k_norm(k.to(hidden.dtype)).to(v.dtype)
        if context.rotation is not None:
            q, k = Rotate.apply(q, *context.rotation), Rotate.apply(k, *context.rotation)
        if context.cache is not None:
            past_k, past_v = context.cache.get(self, (k[:, :, :0], v[:, :, :0]))
            k, v = context.cache[self] = torch.cat([past_k, k], dim=2), torch.cat([past_v, v], dim=2)
        mixed = attend(q, k, v, context, self.dropout if self.training else 0.0)
        return self.out(mixed.transpose(1, 2).flatten(2))


def attend(q: Tensor, k: Tensor, v: Tensor, context: Context, dropout: float) -> Tensor:
    """Over `[rows, heads, length, head size]`; `k` and `v` may have fewer heads."""
    group = q.size(1) // k.size(1)
    if context.kernel == "flex":
        return flex_attend(q, k, v, context.mask)
    # The fused kernels that take a mask do not take groups, and the one that takes anything stores every score.
    if group > 1 and (context.mask is not None or not context.fuses_gqa):
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    if context.first_keys is not None and not torch.compiler.is_compiling():  # a graph's shapes are fixed
        return attend_in_strips(q, k, v, context.mask, context.first_keys, dropout)
    if context.kernel == "products":
        return AttentionByProducts.apply(q, k, v, context.mask)
    causal = context.mask is None and q.size(2) > 1  # a lone query is the newest token, which sees every key
    return functional.scaled_dot_product_attention(
        q, k, v, context.mask, dropout, is_causal=causal, enable_gqa=q.size(1) != k.size(1)
    )


def attend_in_strips(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, firsts: Tensor, dropout: float) -> Tensor:
    """A strip of queries at a time, over only the keys that some of them see."""
    k, v, mixed = k.contiguous(), v.contiguous(), []  # so that the strips save views, and no copies
    for index, (queries, first) in enumerate(zip(q.split(STRIP, dim=2), firsts.tolist(), strict=True)):
        end = (index + 1) * STRIP
        part = mask[:, :, end - STRIP : end, first:end]
        context = Context(cpu_kernel(part.size(3), q.dtype, dropout), part, None)
        mixed.append(attend(queries, k[:, :, first:end], v[:, :, first:end], context, dropout))
    return torch.cat(mixed, dim=2)


def choose_kernel(shape: Shape, hidden: Tensor, packed: bool, training: bool) -> Kernel:
    dropout, dtype = shape.attention_dropout if training else 0.0, compute_dtype(hidden)
    if hidden.is_cpu:
        return cpu_kernel(hidden.size(1), dtype, dropout)
    heads = shape.heads, shape.kv_heads, shape.head_size
    return "flex" if packed and not dropout and flex_runs(hidden.device, dtype, *heads) else "sdpa"


def fuses_gqa(hidden: Tensor) -> bool:
    """On a GPU only flash and cuDNN attention take grouped heads, and they need 16 bits and Ampere."""
    if hidden.is_cuda:
        return compute_dtype(hidden).itemsize == 2 and torch.cuda.get_device_capability(hidden.device) >= (8, 0)
    return True


def cpu_kernel(keys: int, dtype: torch.dtype, dropout: float) -> Kernel:
    """SDPA's 16-bit backward is several times slower there than two matrix products."""
    return "products" if dtype.itemsize == 2 and keys <= LONGEST_FOR_PRODUCTS and not dropout else "sdpa"


def first_keys(positions: Tensor | None) -> Tensor | None:
    """For long packed rows on a CPU: where each strip's documents begin, in whole strips so that shapes recur."""
    if positions is None or not positions.is_cpu or positions.size(1) <= LONGEST_FOR_PRODUCTS:
        return None
    beginnings = (torch.arange(positions.size(1)) * (positions == 0)).cummax(dim=1).values
    return beginnings[:, ::STRIP].amin(dim=0) // STRIP * STRIP


def attention_mask(kernel: Kernel, hidden: Tensor, positions: Tensor | None) -> Any:
    if kernel == "sdpa" and positions is None:
        return None
    if positions is None:
        positions = torch.arange(hidden.size(1), device=hidden.device)[None]
    return block_mask(positions) if kernel == "flex" else dense_mask(positions, compute_dtype(hidden))


def dense_mask(positions: Tensor, dtype: torch.dtype) -> Tensor:
    """`[rows, 1, length, length]`, to add to the scores."""
    documents = (positions == 0).cumsum(dim=1)
    visible = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
