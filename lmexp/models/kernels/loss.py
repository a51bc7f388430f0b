"""The output layer and its cross-entropy, computed a chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lmexp.contracts import IGNORED
from lmexp.models.base import compute_dtype

# Logits held at once. Each chunk costs a pass over the weight's gradient, so they should not be few.
CHUNK_LOGITS_ON_CPU = 2**24
CHUNK_LOGITS_ON_ACCELERATORS = 2**28
TILE_LOGITS_ON_CPU = 2**19  # taken to fp32 at once: few enough to stay in the cache


def chunk_tokens(vocab_size: int, device_type: str) -> int:
    logits = CHUNK_LOGITS_ON_CPU if device_type == "cpu" else CHUNK_LOGITS_ON_ACCELERATORS
    return 1 << max(logits // vocab_size, 1).bit_length() - 1


def cross_entropy_(logits: Tensor, targets: Tensor, scale: Tensor | float | None) -> Tensor:
    """Each token's fp32 loss. Given `scale`, `logits` is overwritten by that multiple of its gradient."""
    exact = logits.float()
    probabilities = exact.softmax(dim=1)
    counted, chosen = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
    # Measured from the likeliest token, since the target's own probability may underflow.
    behind_best = exact.amax(dim=1, keepdim=True) - exact.gather(1, chosen)
    losses = (behind_best - probabilities.amax(dim=1, keepdim=True).log()) * counted
    if scale is not None:
        logits.copy_(probabilities.scatter_add_(1, chosen, -torch.ones_like(losses)).mul_(counted * scale))
    return losses[:, 0]


def fusable_cross_entropy_(logits: Tensor, targets: Tensor, scale: Tensor | float | None) -> Tensor:
    """The same for a compiler. With no gather or scatter, it never has to store the fp32 probabilities."""
    exact, counted = logits.float(), (targets != IGNORED)[:, None]
    normaliser = exact.logsumexp(dim=1, keepdim=True)
    chosen = torch.arange(exact.size(1), device=exact.device) == targets[:, None]
    losses = (normaliser - exact.where(chosen, 0).sum(dim=1, keepdim=True)) * counted
    if scale is not None:
        logits.copy_(((exact - normaliser).exp() - chosen.float()) * (counted * scale))
    return losses[:, 0]


def tiled_cross_entropy_(logits: Tensor, targets: Tensor, scale: Tensor | float | None) -> Tensor:
    """The same without a compiler. On a CPU, where no target is ignored, it makes fewer sweeps over the logits."""
    if not logits.is_cpu:
        return cross_entropy_(logits, targets, scale)
    tokens = max(TILE_LOGITS_ON_CPU // logits.size(1), 1)
    tiles = zip(logits.split(tokens), targets.split(tokens), strict=True)
    return torch.cat([_tile_cross_entropy_(*tile, scale) for tile in tiles])


def _tile_cross_entropy_(logits: Tensor, targets: Tensor, scale: Tensor | float | None) -> Tensor:
    probabilities = logits.softmax(dim=1, dtype=torch.float32)
    chosen = probabilities.gather(1, targets[:, None])
    if chosen.min().item() < torch.finfo(torch.float32).tiny:
        return cross_entropy_(logits, targets, scale)
    if scale is not None:
        probabilities.scatter_(1, targets[:, None], chosen - 1)
        logits.copy_(probabilities if scale == 1 else probabilities.mul_(scale))
    return -chosen[:, 0].log()


class LMHead(nn.Linear):
    """The projection onto the vocabulary. Given targets it returns the loss, and never holds all logits."""

    def __init__(self, width: int, vocab_size: int) -> None:
        super().__init__(width, vocab_size, bias=False)
        self.cross_entropy_: Callable = tiled_cross_entropy_

    def forward(self, hidden: Tensor, targets: Tensor | None = None, per_row: bool = False) -> Tensor:
        if targets is None:
            return super().forward(hidden)
        tokens, labels = hidden.flatten(0, 1), targets.flatten()
        kept: Any = slice(None)
        # Counting the targets would stall an accelerator, so there the ignored ones are only masked.
        if labels.is_cpu and IGNORED in labels:
            kept = (labels != IGNORED).nonzero()[:, 0]
        inputs = tokens[kept].to(compute_dtype(hidden)), self.weight, labels[kept], self.cross_entropy_
        if torch.is_grad_enabled() and not per_row:
            return FusedLinearCrossEntropy.apply(*inputs)
        losses = torch.zeros_like(labels, dtype=torch.float32)
        losses[kept] = linear_cross_entropy(*inputs)[0]
        return losses.view_as(targets).sum(dim=1) if per_row else losses.sum()


class FusedLinearCrossEntropy(torch.autograd.Function):
    """Finds the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kernel: Callable) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.kernel, ctx.dtypes = kernel, (hidden.dtype, weight.dtype)
        # fp16 gradients are in range only under the loss scale, which is not known until the backward pass.
        scale = None if hidden.dtype == torch.float16 else 1.0
        losses, ctx.gradients = linear_cross_entropy(hidden, weight, targets, kernel, scale, ctx.needs_input_grad[1])
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            hidden, weight, targets = ctx.saved_tensors
            _, gradients = linear_cross_entropy(hidden, weight, targets, ctx.kernel, upstream, ctx.needs_input_grad[1])
        else:
            gradients = [None if part is None else part.mul_(upstream) for part in gradients]
        pairs = zip(gradients, ctx.dtypes, strict=True)
        return *(None if part is None else part.to(dtype) for part, dtype in pairs), None, None


@torch.no_grad()
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    kernel: Callable,
    scale: Tensor | float | None = None,
    trains_weight: bool = False,
) -> tuple[Tensor, Any]:
    """Each token's loss and, given `scale`, that multiple of the fp32 gradients of `hidden` and `weight`."""
    weight, vocab_size = weight.to(hidden.dtype), len(weight)
    size = chunk_tokens(vocab_size, hidden.device.type)
    if not weight.is_cpu and vocab_size % 8:  # the fast kernels need aligned rows; the added logits stay 0
        weight = functional.pad(weight, (0, 0, 0, -vocab_size % 64))
    losses = torch.empty_like(targets, dtype=torch.float32)
    hidden_gradient = None if scale is None else torch.empty_like(hidden, dtype=torch.float32)
    wanted = trains_weight and scale is not None
    weight_gradient = torch.zeros_like(weight, dtype=torch.float32) if wanted else None
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits = hidden[chunk] @ weight.T
        losses[chunk] = kernel(logits[:, :vocab_size], targets[chunk], scale)
        if hidden_gradient is not None:
            hidden_gradient[chunk] = logits @ weight
        if weight_gradient is not None:
            weight_gradient += logits.T @ hidden[chunk]
        del logits  # or two chunks would overlap
    weight_gradient = None if weight_gradient is None else weight_gradient[:vocab_size]
    return losses, None if scale is None else (hidden_gradient, weight_gradient)


def chunked_loss(
    project: Callable[[Tensor], Tensor], vocab_size: int, hidden: Tensor, targets: Tensor, per_row: bool
) -> Tensor:
    """The same loss through any function from hidden states to logits, which runs again in the backward."""

    def token_losses(tokens: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(project(tokens).float(), labels, ignore_index=IGNORED, reduction="none")

    size = chunk_tokens(vocab_size, hidden.device.type)
    chunks = zip(hidden.flatten(0, 1).split(size), targets.flatten().split(size), strict=True)
    losses = torch.cat([checkpoint(token_losses, *chunk, use_reentrant=False) for chunk in chunks])
    return losses.view_as(targets).sum(dim=1) if per_row else losses.sum()
