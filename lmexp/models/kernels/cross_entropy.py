"""Cross-entropy that leaves its gradient in place of the logits."""

import torch
from torch import Tensor

from lmexp.contracts import IGNORED

TILE_LOGITS_ON_CPU = 2**19  # taken to fp32 at once: few enough to stay in the cache

Scale = Tensor | float | None  # one number, or `[tokens, 1]`


def scale_of(tokens: slice, scale: Scale) -> Scale:
    return scale[tokens] if isinstance(scale, Tensor) and scale.ndim else scale


def at_columns(logits: Tensor, columns: Tensor) -> Tensor:
    """One of each row. A compiler would store the gradient of a gather, in fp32."""
    if torch.compiler.is_compiling():
        return logits.where(one_hot(logits, columns), 0).sum(dim=1)
    return logits.gather(1, columns[:, None])[:, 0]


def one_hot(logits: Tensor, columns: Tensor) -> Tensor:
    return torch.arange(logits.size(1), device=logits.device) == columns[:, None]


def cross_entropy_(logits: Tensor, targets: Tensor, scale: Scale, z_loss: Tensor | None = None) -> Tensor:
    """Each token's fp32 loss. Given `scale`, `logits` is overwritten by that multiple of its gradient.

    The gradient, though not the loss, includes that of a z-loss with this weight.
    """
    exact = logits.float()
    probabilities, best = exact.softmax(dim=1), exact.amax(dim=1, keepdim=True)
    counted, chosen = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
    # Measured from the likeliest token, since the target's own probability may underflow.
    best_loss = -probabilities.amax(dim=1, keepdim=True).log()
    losses = (best - exact.gather(1, chosen) + best_loss) * counted
    if scale is not None:
        if z_loss is not None:
            probabilities *= 1 + 2 * z_loss * (best + best_loss)
        logits.copy_(probabilities.scatter_add_(1, chosen, -torch.ones_like(losses)).mul_(counted * scale))
    return losses[:, 0]


def fusable_cross_entropy_(logits: Tensor, targets: Tensor, scale: Scale, z_loss: Tensor | None = None) -> Tensor:
    """The same for a compiler. With no gather or scatter, it never has to store the fp32 probabilities."""
    exact, counted = logits.float(), (targets != IGNORED)[:, None]
    normaliser = exact.logsumexp(dim=1, keepdim=True)
    chosen = one_hot(exact, targets)
    losses = (normaliser - exact.where(chosen, 0).sum(dim=1, keepdim=True)) * counted
    if scale is not None:
        gain = 1 if z_loss is None else 1 + 2 * z_loss * normaliser
        logits.copy_(((exact - normaliser).exp() * gain - chosen.float()) * (counted * scale))
    return losses[:, 0]


def tiled_cross_entropy_(logits: Tensor, targets: Tensor, scale: Scale, z_loss: Tensor | None = None) -> Tensor:
    """The same without a compiler. On a CPU, where no target is ignored, it makes fewer sweeps over the logits."""
    if not logits.is_cpu or IGNORED in targets:
        return cross_entropy_(logits, targets, scale, z_loss)
    tokens = max(TILE_LOGITS_ON_CPU // logits.size(1), 1)
    tiles = (slice(start, start + tokens) for start in range(0, len(logits), tokens))
    return torch.cat([_tile_cross_entropy_(logits[at], targets[at], scale_of(at, scale), z_loss) for at in tiles])


def _tile_cross_entropy_(logits: Tensor, targets: Tensor, scale: Scale, z_loss: Tensor | None) -> Tensor:
    probabilities = logits.softmax(dim=1, dtype=torch.float32)
    chosen = probabilities.gather(1, targets[:, None])
    if chosen.min().item() < torch.finfo(torch.float32).tiny:
        return cross_entropy_(logits, targets, scale, z_loss)
    losses = -chosen.log()
    if scale is not None:
        if z_loss is not None:
            gain = 1 + 2 * z_loss * (logits.gather(1, targets[:, None]) + losses)
            probabilities, chosen = probabilities.mul_(gain), chosen * gain
        probabilities.scatter_(1, targets[:, None], chosen - 1)
        logits.copy_(probabilities.mul_(scale) if isinstance(scale, Tensor) or scale != 1 else probabilities)
    return losses[:, 0]
