"""What an objective is given: a micro-batch's logits, which exist only a chunk of tokens at a time."""

import copy
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lmexp.contracts import IGNORED
from lmexp.errors import UserError
from lmexp.models.kernels import loss
from lmexp.models.kernels.cross_entropy import Scale, at_columns, fusable_cross_entropy_, tiled_cross_entropy_
from lmexp.models.layers import compute_dtype
from lmexp.models.reports import LOGGED_BY_THE_LOOP, check_values

OfTokens = Callable[..., Mapping[str, Tensor]]
"""From fp32 logits `[n, vocabulary]`, valid targets `[n]` and perhaps more about each token, `[n]` values by name."""

MOST_GRAPHS = 32  # of one function: for each length of a chunk, and for each way in which the objective calls it


class Logits:
    """Through any head. Each chunk is computed again in the backward pass."""

    positions: Tensor | None = None  # where rows have several documents
    compile_backend: str | None = None
    has_moving_numbers = False  # whether the objective does, so that each step would compile its functions anew
    _bound: tuple[Tensor, int, int] | None = None  # targets, their version, and the most of them that count

    def __init__(self, features: Tensor, head: Callable[[Tensor], Tensor], targets: Any, vocab_size: int) -> None:
        self.features, self.head, self.targets, self.vocab_size = features, head, targets, vocab_size

    def map(self, function: OfTokens, *per_token: Tensor) -> dict[str, Tensor]:
        """Each result is `[rows, length]`, and zero where there is no target."""
        return self._map(function, per_token, loss.tile_tokens(self.vocab_size, self.targets.device.type))

    def log_probabilities(self, features: Tensor | None = None, ahead: int = 0) -> Tensor:
        """In the same form: of the target `ahead` places further on in the same document, from these features."""
        features = self.features if features is None else features
        targets = targets_ahead(self.targets, self.positions, ahead)
        return self.of(features, targets, self.most_targets)._log_probabilities()

    def of(self, features: Tensor, targets: Tensor, most_targets: int | None = None) -> "Logits":
        other = copy.copy(self)
        other.features, other.targets = features, targets
        if most_targets is not None:
            other.most_targets = most_targets
        return other

    @property
    def most_targets(self) -> int | None:
        """As the host has counted them, unless an objective has changed them since."""
        targets, version, count = self._bound or (None, 0, None)
        return count if targets is not None and targets is self.targets and targets._version == version else None

    @most_targets.setter
    def most_targets(self, count: int) -> None:
        self._bound = None if self.targets.is_inference() else (self.targets, self.targets._version, count)

    def _log_probabilities(self) -> Tensor:
        size = loss.chunk_tokens(self.vocab_size, self.targets.device.type)
        return -self._map(_cross_entropy, (), size)["nats"]

    def cross_entropy(self) -> Tensor:
        """Summed over the targets."""
        return -self.log_probabilities().sum()

    def loss(self, per_row: bool) -> Tensor:
        """As a model's `forward` returns it."""
        return -self.log_probabilities().sum(dim=1) if per_row else self.cross_entropy()

    def sums(self, token_losses: OfTokens) -> dict[str, Tensor]:
        """The sums of what `map` would give. Only `loss` need have a gradient, and only through the logits."""
        return {name: each.sum() for name, each in self.map(checked(token_losses)).items()}

    def with_z_loss(self, weight: float) -> dict[str, Tensor]:
        """The sums of `z_loss_terms`."""
        return self.sums(partial(z_loss_terms, weight))

    def _map(self, function: OfTokens, per_token: tuple[Tensor, ...], size: int) -> dict[str, Tensor]:
        kept, (features, of_chunk) = self._kept(), self._through_head(function)
        tokens = [loss.taken(each, kept) for each in (features, self.targets, *per_token)]
        parts = [of_chunk(*chunk) for chunk in zip(*(each.split(size) for each in tokens), strict=True)]
        return {
            name: loss.in_place_of(torch.cat([each[name] for each in parts]), kept, self.targets) for name in parts[0]
        }

    def _through_head(self, function: OfTokens) -> tuple[Tensor, OfTokens]:
        """The features, and the same function of a chunk of those."""
        return self.features, partial(self._compiled(_recomputed, function), function, self.head)

    def _kept(self) -> Tensor | None:
        """Whole tiles if compiled, so that a chunk has one of a few lengths."""
        multiple = loss.tile_tokens(self.vocab_size, self.targets.device.type) if self.compile_backend else 1
        return loss.with_targets(self.targets, self.most_targets, multiple)

    def _compiled(self, caller: Callable, function: OfTokens | None = None) -> Callable:
        would_recompile = self.has_moving_numbers and function not in (None, _cross_entropy)
        return _compiled(caller, self.compile_backend) if self.compile_backend and not would_recompile else caller


class LinearLogits(Logits):
    """Of a head that is one matrix. Gradients are found while a chunk's logits are at hand, wherever they can be."""

    def __init__(self, features: Tensor, head: Any, targets: Any, vocab_size: int) -> None:
        super().__init__(features, head, targets, vocab_size)
        self.weight = head.output.weight

    def _log_probabilities(self) -> Tensor:
        return -loss.token_losses(*self._operands(), self.targets, self._kernel, self.vocab_size, self._kept())

    def cross_entropy(self) -> Tensor:
        return self._summed(self._kernel)

    def sums(self, token_losses: OfTokens) -> dict[str, Tensor]:
        found: list[dict[str, Tensor]] = []
        call = self._compiled(_loss_and_sums, token_losses)

        def losses_of(logits: Tensor, targets: Tensor) -> Tensor:
            losses, others = call(token_losses, logits, targets)
            found.append(others)
            return losses

        tokens = loss.tile_tokens(self.vocab_size, self.targets.device.type, in_cache=call is _loss_and_sums)
        total = self._summed(partial(loss.by_autograd_, losses_of, tokens))
        return {"loss": total} | {name: torch.stack([each[name] for each in found]).sum() for name in found[0]}

    def with_z_loss(self, weight: float) -> dict[str, Tensor]:
        found, z_loss = [], torch.full((), weight, device=self.targets.device)  # a number would be compiled in

        def kernel(logits: Tensor, targets: Tensor, scale: Scale) -> Tensor:
            chosen = self._of_targets(logits, targets)
            nats = self._kernel(logits, targets, scale, z_loss)
            terms = torch.stack([nats, z_loss * (chosen + nats).square()])
            found.append(terms.sum(dim=1))
            return terms.sum(dim=0)

        total = self._summed(kernel)
        return dict(zip(("loss", "cross_entropy", "z_loss"), (total, *torch.stack(found).sum(dim=0)), strict=True))

    def _summed(self, kernel: loss.Kernel) -> Tensor:
        return loss.summed_loss(*self._operands(), self.targets, kernel, self.vocab_size, self._kept())

    def _through_head(self, function: OfTokens) -> tuple[Tensor, OfTokens]:
        features, weight = self._operands()
        product = loss.tile_products(weight, features.dtype, loss.chunk_tokens(self.vocab_size, features.device.type))

        def of_tile(features: Tensor, *others: Tensor) -> Mapping[str, Tensor]:
            with loss.never_saved(lambda: self._whole(product(features))) as logits:
                return self._compiled(_recomputed, function)(function, None, logits, *others)

        return features, of_tile

    # A rank that has only some of the matrix's rows overrides these.

    def _operands(self) -> tuple[Tensor, Tensor]:
        return self.features.to(compute_dtype(self.features)), self.weight

    def _kernel(self, logits: Tensor, targets: Tensor, scale: Scale, z_loss: Tensor | None = None) -> Tensor:
        kernel = self._compiled(fusable_cross_entropy_) if self.compile_backend else tiled_cross_entropy_
        return kernel(logits, targets, scale, z_loss)

    def _of_targets(self, logits: Tensor, targets: Tensor) -> Tensor:
        return at_columns(logits, targets.clamp(min=0)) * (targets != IGNORED)

    def _whole(self, logits: Tensor) -> Tensor:
        return logits


class OwnLogits(Logits):
    """Of a whole model, which makes all its logits at once, or else its own loss. That may have more terms."""

    def __init__(self, model: nn.Module, inputs: Tensor, positions: Tensor | None, targets: Any, size: int) -> None:
        self.call = partial(model, inputs, positions)
        self.head, self.targets, self.vocab_size = nn.Identity(), targets, size

    @cached_property
    def features(self) -> Tensor:  # type: ignore[override]
        return self.call(None, per_row=False)

    def cross_entropy(self) -> Tensor:
        return self.call(self.targets, per_row=False)


def z_loss_terms(weight: float, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    normaliser = logits.logsumexp(dim=1)
    cross_entropy = normaliser - at_columns(logits, targets)
    z_loss = weight * normaliser.square()
    return {"loss": cross_entropy + z_loss, "cross_entropy": cross_entropy, "z_loss": z_loss}


def targets_ahead(targets: Tensor, positions: Tensor | None, ahead: int) -> Tensor:
    if ahead < 0:
        raise UserError(f"log_probabilities looks ahead, so ahead={ahead} may not be negative.")
    if not ahead:
        return targets
    later = functional.pad(targets, (0, ahead), value=IGNORED)[:, ahead:]
    if positions is None:
        return later
    return later.where(functional.pad(positions, (0, ahead))[:, ahead:] == positions + ahead, IGNORED)


def checked(token_losses: OfTokens) -> OfTokens:
    """The same function, with a refusal for a result of the wrong form."""

    def call(logits: Tensor, targets: Tensor) -> Mapping[str, Tensor]:
        values = token_losses(logits, targets)
        if not isinstance(values, Mapping) or "loss" not in values:
            raise UserError('token_losses must return a dictionary with the values to minimise under "loss".')
        for name, each in values.items():
            check_values(name, each, targets.shape, "[n]", taken=LOGGED_BY_THE_LOOP)
        return values

    return call


@cache
def _compiled(function: Callable, backend: str) -> Callable:
    """Nothing is dynamic. The rounding would depend on the shapes that a resumed run meets first, and torch's cache
    serves graphs that have an earlier value of a changing number compiled in (pytorch issue 194976)."""
    with_limit = torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS)
    return with_limit(torch.compile(function, backend=backend, dynamic=False))


def _recomputed(function: OfTokens, head: Callable | None, *tokens: Tensor) -> dict[str, Tensor]:
    """It saves only its inputs, compiled or not."""

    def of_chunk(features: Tensor, *others: Tensor) -> dict[str, Tensor]:
        return _counted(function, features if head is None else head(features), *others)

    return checkpoint(of_chunk, *tokens, use_reentrant=False)


def _loss_and_sums(token_losses: OfTokens, logits: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    values = _counted(checked(token_losses), logits, targets)
    return values["loss"], {name: each.detach().sum() for name, each in values.items() if name != "loss"}


def _counted(function: OfTokens, logits: Tensor, targets: Tensor, *others: Tensor) -> dict[str, Tensor]:
    """On a copy, which the function may change in place."""
    with torch.autocast(logits.device.type, enabled=False):
        values = function(logits.to(torch.float32, copy=function is not _cross_entropy), targets.clamp(min=0), *others)
    return {name: each.float().where(targets != IGNORED, 0) for name, each in values.items()}


def _cross_entropy(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    return {"nats": functional.cross_entropy(logits, targets, reduction="none")}
