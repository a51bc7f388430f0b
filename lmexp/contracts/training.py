"""What the loop asks of an objective, a strategy and stored tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from lmexp.contracts.data import Batch, Share, Tokenizer
from lmexp.contracts.generation import Reply, Sampling

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup


class Weights(Protocol):
    """Whole tensors by name, read one at a time so that nobody holds them all."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str) -> Tensor: ...


class SavedState(Weights, Protocol):
    """A checkpoint's entries. No method is a collective: each rank reads what it needs."""

    def read_like(self, templates: Mapping[str, Tensor]) -> dict[str, Any]:
        """The named entries: sharded and placed like the template if shaped like it, else as they were saved."""

    def under(self, prefix: str) -> SavedState:
        """The entries whose names start with `prefix`, without it."""


@runtime_checkable
class TokenObjective(Protocol):
    """The `objective` node."""

    def token_losses(self, logits: Tensor, targets: Tensor) -> Mapping[str, Tensor]:
        """From fp32 `[n, vocabulary]` logits and `[n]` targets, `[n]` values by name. `loss` is minimised."""


class Logits(Protocol):
    """A micro-batch's logits, which exist a chunk at a time."""

    features: Tensor  # `[rows, length, width]`, after the head's norm
    targets: Tensor  # `[rows, length]`

    def map(self, function: Callable[..., Mapping[str, Tensor]], *per_token: Tensor) -> dict[str, Tensor]:
        """`function(logits, targets, *per_token)` is as `token_losses`. Each result is `[rows, length]`, and zero
        where there is no target."""

    def log_probabilities(self, features: Tensor | None = None, ahead: int = 0) -> Tensor:
        """In the same form: of the target `ahead` places further on in the same document, from these features."""

    def cross_entropy(self) -> Tensor:
        """Summed over the targets, by the quickest kernel. It may only be added to a loss, times a constant."""

    def sums(self, token_losses: Callable[..., Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Likewise the sums of what `map` would give. The gradient of `loss` flows only through the logits."""

    def with_z_loss(self, weight: float) -> dict[str, Tensor]:
        """Likewise `cross_entropy`, `z_loss` and their sum `loss`, which alone has a gradient."""


class Teacher(Protocol):
    """A frozen model that is laid out like the one that trains."""

    def last_hidden(self, batch: Batch) -> Tensor:
        """`[rows, length, ...]`, from rows in host memory. Every rank makes the same calls."""

    def project(self, hidden: Tensor) -> Tensor:
        """From some tokens of that, their logits."""


@runtime_checkable
class TalliesSteps(Protocol):
    """A layer that counts something in each pass, and acts on the whole step's count. `name` is its path."""

    tally: Any  # this rank's integers so far, or 0
    tally_size: int
    moved_by_tally: Sequence[str]  # its frozen parameters that `after_step` changes

    def after_step(self, name: str, tally: Tensor, updated: bool) -> Mapping[str, Tensor]:
        """Given the sum over the ranks, in host memory. It returns numbers to log."""

    def state(self, name: str) -> Mapping[str, Tensor]: ...

    def load(self, name: str, saved: SavedState) -> None: ...


class StepResult(NamedTuple):
    """One optimizer step, summed over the ranks of a replica and equal on all of them."""

    loss_sum: float
    targets: int
    tokens: int
    grad_norm: float  # before clipping; the update is skipped when it is not finite
    backed_off: bool = False  # skipped only because fp16's loss scale was too high
    skipped: bool = False  # on purpose, by train.skip_spikes or train.skip_steps
    statistics: Mapping[str, Any] | None = None  # this rank's part of each; None on all ranks or on none


class Strategy(Protocol):
    """A model and its optimizer, laid out over the ranks. Every rank makes the same calls.

    Names are those of the plain model, with a tied weight under its first name. A tensor is a DTensor where
    ranks hold parts of it, and a pipeline stage leaves out the other stages' tensors.
    """

    share: Share
    micro_batch_size: int
    replica: int
    peers: ProcessGroup | None  # the ranks that hold the same shards in each replica, if there are several
    # By the prefix of their metrics, each sort of weights to evaluate: inside its context, the model has them.
    versions: dict[str, Callable[[], AbstractContextManager]]
    teacher: Any  # a `Teacher`, if the objective has named one

    @property
    def bytes_per_step(self) -> int:
        """What this rank sends inside its replica."""

    def train_step(self, batch: Batch, step: int, lr_factor: float) -> StepResult:
        """Update on this rank's share of the step, which is given in host memory."""

    def finish_step(self, result: StepResult) -> StepResult:
        """Once the replicas have had their exchange: move the weights' average, and add the step's statistics."""

    def score(self, batch: Batch, objective: TokenObjective | None = None) -> Tensor:
        """Summed loss per row, of any length. Of the ranks that share the rows, all but one return zeros.

        Targets `[rows, length, n]` are n alternatives, which share one pass and give `[rows, n]`.
        """

    def length_for(self, tokens: int) -> int:
        """To which this layout can cut rows that have at most so many tokens."""

    def read_tokens(self, batch: Batch, read: Callable[[Any], Tensor], at_start: bool = False) -> Tensor:
        """`[rows, length]` values that `read` makes of the logits, between steps and in host memory.

        `at_start` takes the weights that the objective began with, which it must have named as its teacher.
        """

    def generate(
        self, tokenizer: Tokenizer, prompts: Sequence[Sequence[int]], seeds: Sequence[int], sampling: Sampling
    ) -> list[Reply]:
        """For this rank's share of the prompts, which may be of any size."""

    def once(self, function: Callable[[], Any]) -> Any:
        """Call it on one of the ranks that share this rank's rows. All of them get its result, or its error."""

    def weights(self) -> dict[str, Tensor]:
        """The live, trainable weights that this rank holds, for replicas to synchronise in place."""

    def saved_weights(self) -> dict[str, Tensor]:
        """Those that a checkpoint holds, with the values that the model has now."""

    def state(self) -> dict[str, Any]:
        """`model/<name>` and `optimizer/<name>/<key>`; where used, `ema/`, `scaler/`, `spikes/`, `objective/`."""
