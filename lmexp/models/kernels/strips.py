"""Causal attention on a CPU by plain products, for a strip of queries at a time and only the keys that it may see."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

QUERY_CHUNK = 128  # the queries of a strip, at most
LONGEST_STORED = 512  # in longer rows the backward pass finds the attention weights again


def strip_height(length: int, element_size: int) -> int:
    """Lower strips compute less of what is hidden, which pays where products are slow and rows are short."""
    return QUERY_CHUNK // 2 if element_size > 2 and length <= LONGEST_STORED else QUERY_CHUNK


class StripAttention(torch.autograd.Function):
    """Over `[rows, heads, length, head size]`, where `k` and `v` may have fewer heads.

    `mask` is added to the scores, and None is the causal one. `firsts` has the first key of each place, or is empty.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, firsts: list[int]) -> Tensor:
        ctx.height = strip_height(q.size(2), q.element_size())
        ctx.spans, ctx.kv_heads = list(_spans(q.size(2), ctx.height, firsts)), k.size(1)
        strips, k, v = _strips(q, ctx.height, ctx.kv_heads), k.flatten(0, 1).contiguous(), v.flatten(0, 1).contiguous()
        mixed, stored = [], []
        for strip, (queries, keys) in zip(strips, ctx.spans, strict=True):
            weights = _weights(strip, k, mask, queries, keys)
            mixed.append(weights @ v[:, keys])
            stored += [weights] if q.size(2) <= LONGEST_STORED else []
        ctx.save_for_backward(k, v, None if stored else mask, *strips, *stored)
        return _joined(mixed, *q.shape[:2])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        k, v, mask, *saved = ctx.saved_tensors
        strips, stored = saved[: len(ctx.spans)], saved[len(ctx.spans) :]
        for_q, for_k, for_v = [], None, None
        for index, above in reversed(list(enumerate(_strips(upstream, ctx.height, ctx.kv_heads)))):
            strip, (queries, keys) = strips[index], ctx.spans[index]
            weights = stored[index] if stored else _weights(strip, k, mask, queries, keys)
            for_scores = torch._softmax_backward_data(above @ v[:, keys].mT, weights, -1, weights.dtype)
            for_q.append(_scaled_product(for_scores, k[:, keys], k.size(2)))
            exact = len(stored) == 0  # a sum of many strips needs fp32. torch 2.10 cannot compile `not` on a tuple
            for_k = _added(for_k, _scaled_product(for_scores.mT, strip, k.size(2)), keys, exact)
            for_v = _added(for_v, weights.mT @ above, keys, exact)
        assert for_k is not None and for_v is not None
        for_keys = (each.to(k.dtype).unflatten(0, (-1, ctx.kv_heads)) for each in (for_k, for_v))
        return _joined(for_q[::-1], *upstream.shape[:2]), *for_keys, None, None


def _spans(length: int, height: int, firsts: list[int]) -> Iterator[tuple[slice, slice]]:
    """Each strip's queries and keys. Those come in whole strips too, so that shapes recur."""
    for start in range(0, length, height):
        end = min(start + height, length)
        yield slice(start, end), slice(firsts[start] // height * height if firsts else 0, end)


def _strips(heads: Tensor, height: int, kv_heads: int) -> list[Tensor]:
    """A group's heads lie one below the other, so that no key is copied for them."""
    return [each.reshape(len(heads) * kv_heads, -1, each.size(3)) for each in heads.split(height, dim=2)]


def _joined(strips: list[Tensor], rows: int, heads: int) -> Tensor:
    """In memory a token's heads lie side by side, as the layers before and after have them."""
    return torch.cat([each.view(rows, heads, -1, each.size(2)).transpose(1, 2) for each in strips], 1).transpose(1, 2)


def _weights(strip: Tensor, k: Tensor, mask: Tensor | None, queries: slice, keys: slice) -> Tensor:
    scores, height = _scaled_product(strip, k[:, keys].mT, k.size(2)), queries.stop - queries.start
    by_head = scores.view(1 if mask is None else len(mask), -1, height, scores.size(2))
    if mask is None:
        by_head[..., -height:].add_(scores.new_full((height, height), -torch.inf).triu_(1))
    else:
        by_head.add_(mask[:, :, queries, keys])
    return scores.softmax(dim=-1)


def _scaled_product(left: Tensor, right: Tensor, head_size: int) -> Tensor:
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=head_size**-0.5)


def _added(total: Tensor | None, part: Tensor, keys: slice, exact: bool) -> Tensor:
    """The last strip comes first, and its keys end the row."""
    if total is None:
        total = part.float() if exact else part
        return torch.nn.functional.pad(total, (0, 0, keys.start, 0)) if keys.start else total
    total[:, keys] += part
    return total
