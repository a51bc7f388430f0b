"""Flex attention over packed documents, and whether this machine can build its kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lmexp.console import warn
from lmexp.hardware import Hardware

FLEX_BLOCK = 128
NARROWEST_HEAD = 16


def flex_attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, score_mod: Callable | None = None) -> Tensor:
    return (_attend if torch.compiler.is_compiling() else _compiled(_attend))(q, k, v, mask, score_mod)


def flex_takes(q: Tensor, v: Tensor, dropout: float) -> bool:
    return not dropout and min(q.size(-1), v.size(-1)) >= NARROWEST_HEAD


@functools.cache
def flex_runs(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_size: int) -> bool:
    supported = head_size >= NARROWEST_HEAD and Hardware.runs_triton(device.type)
    return supported and flex_builds(device, dtype, heads, kv_heads, head_size)


def flex_builds(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_size: int) -> bool:
    """Found by trying, since Triton needs a C compiler, and a kernel may exceed the device's shared memory."""
    positions = torch.arange(2 * FLEX_BLOCK, device=device).expand(2, -1)
    sizes = [(2, count, 2 * FLEX_BLOCK, head_size) for count in (heads, kv_heads, kv_heads)]
    q, k, v = (torch.zeros(size, dtype=dtype, device=device, requires_grad=True) for size in sizes)
    try:
        with torch.enable_grad():
            _compiled(_attend_and_sum)(q, k, v, block_mask(positions)).backward()
    except Exception as error:  # the compiler passes on whatever its tools raised
        reason = str(error).strip().partition("\n")[0][:200]
        warn(f"Flex attention does not build here, so packed rows take a dense mask, which is slower: {reason}")
        return False
    return True


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, score_mod: Callable | None = None) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    # Left to itself, torch takes its decoding kernel below 128 tokens, and with grouped heads may find no tiling.
    options: Any = {"FORCE_USE_FLEX_ATTENTION": True}
    return flex_attention(q, k, v, score_mod, mask, enable_gqa=q.size(1) != k.size(1), kernel_options=options)


def _attend_and_sum(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
    """A function of its own, so that the trial's shapes do not make the real ones dynamic."""
    return _attend(q, k, v, mask).sum()


@functools.cache
def _compiled(function: Callable) -> Callable:
    """Always, also in evals, which turn the compiler off: uncompiled, flex attention stores every score."""
    compiled = torch.compiler.set_stance("default")(torch.compile(function))
    # Only shapes may be dynamic: torch's cache can serve a graph with an earlier value of a dynamic float.
    return torch._dynamo.config.patch(recompile_limit=64, suppress_errors=False, specialize_float=True)(compiled)


def block_mask(positions: Tensor, window: int | None = None) -> Any:
    """Flex attention's list of tiles, found from each tile's first and last document alone."""
    from torch.nn.attention.flex_attention import BlockMask

    length = positions.size(1)
    documents = (functional.pad(positions, (0, -length % FLEX_BLOCK)) == 0).cumsum(dim=1)
    first, last = documents[:, None, ::FLEX_BLOCK], documents[:, None, FLEX_BLOCK - 1 :: FLEX_BLOCK]
    touched = (first[..., :, None] <= last[..., None, :]).tril()
    full = (last[..., :, None] == first[..., None, :]).tril(-1)
    if window:  # tiles that lie d apart have tokens from 128 d - 127 to 128 d + 127 apart
        touched, full = touched.triu(-((window + FLEX_BLOCK - 2) // FLEX_BLOCK)), full.triu(1 - window // FLEX_BLOCK)

    def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
        return tiles.sum(dim=-1).int(), tiles.int().argsort(dim=-1, descending=True, stable=True).int()

    reach = torch.full((), window or 0, device=positions.device)  # a number would be compiled in, and it may grow

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = (query >= key) & (documents[row, query] == documents[row, key])
        return seen & (query - key < reach) if window else seen

    return BlockMask.from_kv_blocks(
        *listed(touched & ~full), *listed(full), BLOCK_SIZE=FLEX_BLOCK, mask_mod=visible, seq_lengths=(length, length)
    )
