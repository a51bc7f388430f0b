"""Many linear layers of one shape in one product, each for its own run of tokens."""

from collections.abc import Callable
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmexp.shards import is_distributed

ROW_ALIGNMENT = 16  # bytes
MOST_GROUPS = 1023  # that CUDA's kernel takes


class GroupedLinear(nn.Linear):
    """The matrices lie one below the other in one weight, which so shards evenly among any number of ranks."""

    def __init__(self, matrices: int, inputs: int, outputs: int) -> None:
        super().__init__(inputs, matrices * outputs, bias=False)
        self.matrices = matrices

    def forward(self, tokens: Tensor, ends: Tensor) -> Tensor:  # type: ignore[override]
        """`tokens` are sorted by group. `ends` has the int32 cumulative count of each group that this rank holds."""
        weight: Any = self.weight
        return self.product(tokens, weight.to_local() if is_distributed(weight) else weight, ends)

    def product(self, tokens: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        stack, is_one_kernel = weight.to(tokens.dtype).unflatten(0, (len(ends), -1)), self.has_kernel(tokens, ends)
        function: Any = grouped_product if is_one_kernel or tokens.is_cpu else one_by_one
        if torch.compiler.is_compiling() and not is_one_kernel:
            function = torch.compiler.disable(function)
        return function(tokens, stack, ends)

    def has_kernel(self, tokens: Tensor, ends: Tensor) -> bool:
        """Whether the product can be compiled, and needs no `ends` on the host. torch's fallback would fetch them."""
        if tokens.dtype != torch.bfloat16 or len(ends) > MOST_GROUPS:
            return False
        if tokens.is_cuda:
            return not torch.version.hip and torch.cuda.get_device_properties(tokens.device).major in (9, 10)
        return tokens.is_cpu or tokens.is_meta


def one_by_one(tokens: Tensor, stack: Tensor, ends: Tensor, product: Callable = functional.linear) -> Tensor:
    sizes = [end - start for start, end in pairwise([0, *ends[:-1].tolist(), len(tokens)])]
    return torch.cat([product(*group) for group in zip(tokens.split(sizes), stack.unbind(), strict=True)])


def grouped_product(tokens: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    more_outputs, more_inputs = (-size % (ROW_ALIGNMENT // tokens.element_size()) for size in stack.shape[1:])
    if not (more_outputs or more_inputs):
        return functional.grouped_mm(tokens.contiguous(), stack.contiguous().mT, offs=ends)
    padded = functional.pad(tokens, (0, more_inputs)), functional.pad(stack, (0, more_inputs, 0, more_outputs))
    return grouped_product(*padded, ends)[:, : stack.size(1)]


def in_recurring_sizes(function: Callable[[Tensor, Tensor], Tensor], tokens: Tensor, counts: Tensor) -> Tensor:
    """A CPU builds a 16-bit kernel for each new height, which takes longer than the product. So groups get padding."""
    if not tokens.is_cpu or tokens.element_size() > 2 or torch.compiler.is_compiling():
        return function(tokens, counts)
    sizes = counts.tolist()
    gaps = [-size % (1 << max(size.bit_length() - 4, 3)) for size in sizes]  # eight heights to an octave
    padding = (tokens.new_zeros(gap, tokens.size(1)) for gap in gaps)
    padded = torch.cat([*chain(*zip(tokens.split(sizes), padding, strict=True))])
    outputs = function(padded, counts + torch.tensor(gaps))
    return torch.cat(outputs.split([*chain(*zip(sizes, gaps, strict=True))])[::2])


class Permute(torch.autograd.Function):
    """Row i of the result is row `order[i] // copies`. The backward pass only gathers too, so it repeats its bits."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return tokens.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = upstream.index_select(0, ctx.saved_tensors[0])
        return gradient.unflatten(0, (-1, ctx.copies)).sum(dim=1) if ctx.copies > 1 else gradient, None, None, None


def sorting(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The stable order by group, and its inverse."""
    order = groups.argsort(stable=True)
    return order, torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
