"""A linear head and its loss in one sweep over chunks of tokens, which also finds the gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from lmexp.contracts import IGNORED
from lmexp.errors import UserError
from lmexp.models.kernels.cross_entropy import TILE_LOGITS_ON_CPU, Scale, scale_of

# Logits held at once. Each chunk costs a pass over the weight's gradient, so they should not be few.
CHUNK_LOGITS_ON_CPU = 2**25
CHUNK_LOGITS_ON_ACCELERATORS = 2**28
TILES = 4  # of a chunk, for a function of which autograd keeps several tensors in fp32
FP32_BYTES = 4

Kernel = Callable[..., Tensor]
"""From logits and targets, each token's loss. Given a scale, it overwrites the logits by so much of their gradient."""


def chunk_tokens(vocab_size: int, device_type: str) -> int:
    logits = CHUNK_LOGITS_ON_CPU if device_type == "cpu" else CHUNK_LOGITS_ON_ACCELERATORS
    return 1 << max(logits // vocab_size, 1).bit_length() - 1


def tile_tokens(vocab_size: int, device_type: str, in_cache: bool = False) -> int:
    """`in_cache` suits uncompiled code on a CPU, which makes many sweeps over the logits."""
    if in_cache and device_type == "cpu":
        return max(TILE_LOGITS_ON_CPU // vocab_size, 1)
    return max(chunk_tokens(vocab_size, device_type) // TILES, 1)


def with_targets(targets: Tensor, at_most: int | None, multiple: int) -> Tensor | None:
    """An index of the tokens that need logits, filled up with others, which the kernels mask. None stands for all.

    Counting would stall an accelerator, so there the host has to say how many there are `at_most`.
    """
    if targets.is_cpu:
        count = int((targets != IGNORED).sum())
        assert at_most is None or count <= at_most
    else:
        count = targets.numel() if at_most is None else at_most
    count = max(count + -count % multiple, multiple)  # never none, so that a loss of zero still reaches every weight
    return (targets.flatten() == IGNORED).int().argsort(stable=True)[:count] if count < targets.numel() else None


def taken(values: Tensor, kept: Tensor | None) -> Tensor:
    return values.flatten(0, 1) if kept is None else values.flatten(0, 1).index_select(0, kept)


def in_place_of(values: Tensor, kept: Tensor | None, targets: Tensor) -> Tensor:
    whole = values.clone() if kept is None else values.new_zeros(targets.numel()).index_copy_(0, kept, values)
    return whole.view_as(targets)


def summed_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, kernel: Kernel, vocab_size: int, kept: Tensor | None = None
) -> Tensor:
    """`weight` may have only some of the vocabulary's rows."""
    if not torch.is_grad_enabled():
        return token_losses(hidden, weight, targets, kernel, vocab_size, kept).sum()
    size = chunk_tokens(vocab_size, hidden.device.type)
    return FusedLinearCrossEntropy.apply(taken(hidden, kept), weight, taken(targets, kept), kernel, size, True)


def token_losses(
    hidden: Tensor, weight: Tensor, targets: Tensor, kernel: Kernel, vocab_size: int, kept: Tensor | None = None
) -> Tensor:
    """To be weighed in any way."""
    operands = taken(hidden, kept), weight, taken(targets, kept), kernel, chunk_tokens(vocab_size, hidden.device.type)
    if torch.is_grad_enabled():
        return in_place_of(FusedLinearCrossEntropy.apply(*operands, False), kept, targets)
    return in_place_of(linear_cross_entropy(*operands)[0], kept, targets)


def by_autograd_(losses_of: Kernel, tokens: int, logits: Tensor, targets: Tensor, scale: Any) -> Tensor:
    """A `Kernel` from any function that gives each token's loss, to which it gives so many at a time."""
    losses = []
    for tile, labels in zip(logits.split(tokens), targets.split(tokens), strict=True):
        with torch.set_grad_enabled(scale is not None):
            leaf = tile.detach().requires_grad_()
            own = losses_of(leaf, labels)
            if scale is not None:
                tile.detach().copy_(torch.autograd.grad(own.sum() * scale, leaf)[0])
        losses.append(own.detach())
    return torch.cat(losses)


class FusedLinearCrossEntropy(torch.autograd.Function):
    """Finds the gradients in the forward pass, while each chunk's logits are at hand, if they need only scaling."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kernel: Kernel, size: int, summed: bool
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.chunking, ctx.dtypes, trains = (kernel, size), (hidden.dtype, weight.dtype), ctx.needs_input_grad[1]
        # Only the backward pass brings the loss scale, which fp16 gradients need to be in range, and each token's
        # weight in the objective, which the matrix's gradient needs.
        if hidden.dtype == torch.float16 or (trains and not summed):
            losses, ctx.gradients = linear_cross_entropy(hidden, weight, targets, kernel, size)
        else:  # detached, or a count of FLOPs would add their gradients again
            operands = hidden.detach(), weight.detach(), targets
            losses, ctx.gradients = linear_cross_entropy(*operands, kernel, size, 1.0, trains)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        gradients, ctx.gradients = ctx.gradients, None
        scale = upstream[:, None] if upstream.ndim else upstream
        if gradients is None:
            (hidden, weight, targets), (kernel, size) = ctx.saved_tensors, ctx.chunking
            _, gradients = linear_cross_entropy(hidden, weight, targets, kernel, size, scale, ctx.needs_input_grad[1])
        else:
            gradients = [None if part is None else part.mul_(scale) for part in gradients]
        pairs = zip(gradients, ctx.dtypes, strict=True)
        return *(None if part is None else part.to(dtype) for part, dtype in pairs), None, None, None, None


@torch.no_grad()
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    kernel: Kernel,
    size: int,
    scale: Scale = None,
    trains_weight: bool = False,
) -> tuple[Tensor, Any]:
    """Each token's loss and, given `scale`, that multiple of the fp32 gradients of `hidden` and `weight`.

    A chunk is `size` tokens.
    """
    weight, vocab_size = _aligned(weight, hidden.dtype), len(weight)
    losses = torch.empty_like(targets, dtype=torch.float32)
    hidden_gradient = None if scale is None else torch.empty_like(hidden, dtype=torch.float32)
    weight_gradient = None
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits = hidden[chunk] @ weight.T
        losses[chunk] = kernel(logits[:, :vocab_size], targets[chunk], scale_of(chunk, scale))
        if hidden_gradient is not None:
            hidden_gradient[chunk] = logits @ weight
            weight_gradient = _with_product(weight_gradient, logits.T, hidden[chunk]) if trains_weight else None
        del logits  # or two chunks would overlap
    weight_gradient = None if weight_gradient is None else weight_gradient[:vocab_size]
    return losses, None if scale is None else (hidden_gradient, weight_gradient)


def tile_products(weight: Tensor, dtype: torch.dtype, size: int) -> Callable[[Tensor], Tensor]:
    """From a tile's features to its logits, under autograd, which would write a weight's gradient for each tile.

    Here the tiles' gradients wait until they make a chunk of `size` tokens, and the chunks add up in fp32.
    """
    matrix = _Matrix(weight, dtype, size)
    link = _AfterAllTiles.apply(weight, matrix)
    return lambda hidden: _TileProduct.apply(hidden, link, matrix)[:, : matrix.rows]


class _Matrix:
    def __init__(self, weight: Tensor, dtype: torch.dtype, size: int) -> None:
        self.weight, self.rows, self.size = _aligned(weight, dtype), len(weight), size
        self.waiting: list[tuple[Tensor, Tensor]] = []  # each tile's gradient of the logits, and its features
        self.gradient: Tensor | None = None

    def add_waiting(self, at_least: int) -> None:
        if sum(len(hidden) for _, hidden in self.waiting) >= at_least:
            (logits, hidden), self.waiting = map(torch.cat, zip(*self.waiting, strict=True)), []
            self.gradient = _with_product(self.gradient, logits.T, hidden)


class _AfterAllTiles(torch.autograd.Function):
    """Each tile takes its result, so autograd comes here last."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, matrix: _Matrix) -> Tensor:
        ctx.matrix = matrix
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        ctx.matrix.add_waiting(at_least=1)
        gradient, ctx.matrix.gradient = ctx.matrix.gradient, None
        return gradient[: ctx.matrix.rows], None


class _TileProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, link: Tensor, matrix: _Matrix) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.matrix, ctx.last = matrix, link.grad_fn
        return hidden @ matrix.weight.T

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        _refuse_second_derivatives()
        if ctx.last and torch._C._will_engine_execute_node(ctx.last):
            ctx.matrix.waiting.append((upstream, *ctx.saved_tensors))
            ctx.matrix.add_waiting(at_least=ctx.matrix.size)
        return upstream @ ctx.matrix.weight, None, None


@contextmanager
def never_saved(make: Callable[[], Tensor]) -> Iterator[Tensor]:
    """Its result, which is made again if the backward pass needs it."""
    made = make()
    storage = made.untyped_storage()._cdata

    def pack(saved: Tensor) -> Any:
        if type(saved) is Tensor and saved.layout == torch.strided and saved.untyped_storage()._cdata == storage:
            return saved.size(), saved.stride(), saved.storage_offset()
        return saved.detach()

    @torch.no_grad()
    def unpack(packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else make().as_strided(*packed)

    with saved_tensors_hooks(pack, unpack):
        yield made


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise UserError("The head has no second derivative: make logits of your own from logits.features for that.")


@torch.no_grad()
def _aligned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The fast kernels need aligned rows. The added logits stay 0."""
    cast = weight.to(dtype)
    return cast if weight.is_cpu or not len(weight) % 8 else functional.pad(cast, (0, 0, 0, -len(weight) % 64))


def _with_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, in fp32 and in place."""
    if left.dtype != torch.float32 and _adds_in_fp32(left.dtype, left.device):
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    if total is None:
        return (left @ right).float()
    if left.dtype == torch.float32:
        return total.addmm_(left, right)
    # A CPU would make a whole fp32 copy of the product first, so there it goes by tiles.
    rows = max(TILE_LOGITS_ON_CPU // total.size(1), 1) if total.is_cpu else len(total)
    torch._foreach_add_(total.split(rows), (left @ right).split(rows))
    return total


@cache
def _adds_in_fp32(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a 16-bit product can be added to an fp32 matrix as it is made. That varies by GPU and by torch."""
    if device.type in ("cpu", "hpu"):
        return False
    total, operand = (torch.zeros(8, 8, dtype=each, device=device) for each in (torch.float32, dtype))
    try:
        torch.addmm(total, operand, operand, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return True


def peak_bytes(
    width: int, vocab_size: int, tokens: int, element_size: int, device_type: str, mixed: bool, trained: bool
) -> int:
    """The most that the head and loss hold at once. `mixed` says that autocast casts fp32 weights."""
    logits = min(tokens, chunk_tokens(vocab_size, device_type)) * vocab_size
    in_fp32 = min(logits, TILE_LOGITS_ON_CPU) if device_type == "cpu" else logits
    per_feature = (FP32_BYTES if mixed else element_size) + element_size + FP32_BYTES
    weights = width * vocab_size
    softmax = in_fp32 * FP32_BYTES * (1 if element_size == FP32_BYTES else 2)
    gradient = trained * weights * FP32_BYTES
    # A 16-bit copy of it: a chunk's part, where the product cannot add that itself, or in the end the whole.
    part = trained * weights * element_size * (element_size < FP32_BYTES and not (mixed and device_type == "cuda"))
    is_one_chunk = logits == tokens * vocab_size  # whose softmax is gone before there is a gradient
    passing = max(softmax, gradient + part) if is_one_chunk else gradient + max(softmax, part)
    return (logits + mixed * weights) * element_size + passing + width * tokens * per_feature
