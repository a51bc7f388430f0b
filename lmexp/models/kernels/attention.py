"""Causal attention within documents, by the fastest kernel for the device and config."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lmexp.models.base import compute_dtype
from lmexp.models.kernels.flex import block_mask, flex_attend
from lmexp.models.kernels.fused import MatmulAttention

Kernel = Literal["matmul", "sdpa", "flex"]

LONGEST_FOR_MATMUL = 512  # beyond this, storing the attention weights costs more than it saves
QUERY_CHUNK = 128  # queries


class AttentionContext(NamedTuple):
    """What the attention of every block shares in one pass."""

    kernel: Kernel
    mask: Any  # in the kernel's own form; None for plain causal SDPA
    rope: tuple[Tensor, Tensor] | None
    first_keys: Tensor | None = None  # of each chunk, where attention goes by chunks
    kv_cache: dict | None = None  # while generating: each layer's keys and values so far
    fuses_gqa: bool = True


def attend(q: Tensor, k: Tensor, v: Tensor, context: AttentionContext, dropout: float) -> Tensor:
    """Over `[rows, heads, length, head size]`; `k` and `v` may have fewer heads."""
    group = q.size(1) // k.size(1)
    if context.kernel == "flex":
        return flex_attend(q, k, v, context.mask)
    # The fused kernels that take a mask do not take groups, and the one that takes anything stores every score.
    if group > 1 and (context.mask is not None or not context.fuses_gqa):
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    if context.first_keys is not None and not torch.compiler.is_compiling():  # a graph's shapes are fixed
        return attend_in_chunks(q, k, v, context.mask, context.first_keys, dropout)
    if context.kernel == "matmul":
        return MatmulAttention.apply(q, k, v, context.mask)
    causal = context.mask is None and q.size(2) > 1  # a lone query is the newest token, which sees every key
    return functional.scaled_dot_product_attention(
        q, k, v, context.mask, dropout, is_causal=causal, enable_gqa=q.size(1) != k.size(1)
    )


def attend_in_chunks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, firsts: Tensor, dropout: float) -> Tensor:
    """A chunk of queries at a time, over only the keys that some of them see."""
    k, v, mixed = k.contiguous(), v.contiguous(), []  # so that the chunks save views, and no copies
    for index, (queries, first) in enumerate(zip(q.split(QUERY_CHUNK, dim=2), firsts.tolist(), strict=True)):
        end = (index + 1) * QUERY_CHUNK
        part = mask[:, :, end - QUERY_CHUNK : end, first:end]
        context = AttentionContext(cpu_kernel(part.size(3), q.dtype, dropout), part, None)
        mixed.append(attend(queries, k[:, :, first:end], v[:, :, first:end], context, dropout))
    return torch.cat(mixed, dim=2)


def fuses_gqa(hidden: Tensor) -> bool:
    """On a GPU only flash and cuDNN attention take grouped heads, and they need 16 bits and Ampere."""
    if hidden.is_cuda:
        return compute_dtype(hidden).itemsize == 2 and torch.cuda.get_device_capability(hidden.device) >= (8, 0)
    return True


def cpu_kernel(keys: int, dtype: torch.dtype, dropout: float) -> Kernel:
    """SDPA's 16-bit backward is several times slower there than two matrix products."""
    return "matmul" if dtype.itemsize == 2 and keys <= LONGEST_FOR_MATMUL and not dropout else "sdpa"


def first_keys(positions: Tensor | None) -> Tensor | None:
    """For long packed rows on a CPU: where each chunk's documents begin, in whole chunks so that shapes recur."""
    if positions is None or not positions.is_cpu or positions.size(1) <= LONGEST_FOR_MATMUL:
        return None
    beginnings = (torch.arange(positions.size(1)) * (positions == 0)).cummax(dim=1).values
    return beginnings[:, ::QUERY_CHUNK].amin(dim=0) // QUERY_CHUNK * QUERY_CHUNK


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
