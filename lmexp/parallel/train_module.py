"""The one module that every engine wraps: from a micro-batch, through the model, to the objective's loss."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lmexp.contracts import IGNORED, Batch
from lmexp.models import Context, LanguageModel
from lmexp.models.cache import Cache
from lmexp.models.logits import Logits
from lmexp.objectives import Objective
from lmexp.parallel.boundary import Boundary

if TYPE_CHECKING:
    from lmexp.parallel.native.context_parallel import SlicedRows


class TrainModule(nn.Module):
    """FSDP and ZeRO 3 gather the embedding, the head and the objective's parameters around its `forward`."""

    objective: Objective

    def __init__(
        self,
        model: LanguageModel,
        objective: Objective,
        autocast: AbstractContextManager,
        received: Boundary | None = None,
        sent: Boundary | None = None,
    ) -> None:
        """`model` is this rank's stage. In a pipeline, it meets the others at these boundaries."""
        super().__init__()
        self.model, self.autocast, self.received, self.sent = model, autocast, received, sent
        self.tensor_rank, self.tensor_ranks = 0, 1
        vars(self)["objective"] = objective  # no submodule: the model holds its parameters, if it has any to train
        self.slicing: Callable[[Batch], SlicedRows] | None = None  # under context parallelism
        self.compile_backend: str | None = None  # for the head and the objective's functions of the logits
        self.static_shapes = False  # whether the head takes every token, since each count would cost a compilation
        self.start_step()

    def start_step(self, scale: float = 1.0, loss_divisor: int = 1, weight: float = 1.0) -> None:
        """The backward pass starts from the objective's summed loss x `weight` x `scale` x `loss_divisor`.

        `scale` divides by the step's targets, and has fp16's loss scale. `weight` is the targets over the objective's
        own count. An engine divides by `loss_divisor` again, but not an auxiliary loss, which gets `scale` alone.
        """
        self.scale, self.loss_divisor, self.weight = scale, loss_divisor, weight
        self.sums: dict[str, list[Tensor]] = defaultdict(list)  # of each micro-batch, unscaled, by the metric's name

    def forward(
        self,
        inputs: Tensor,
        batch: Batch,
        given: Mapping[str, Tensor] | None = None,
        read: Callable[[Any], Tensor] | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """This stage's output, from what the stage before sent. In the end that is the loss, ready for `backward`.

        The objective is also `given` what it has asked for. Scoring and generating `read` the logits in its place.
        """
        slices = self.slicing(batch) if self.slicing and not read else None
        if slices:
            batch = slices.own_tokens(batch)
        loss_scale = None if read else self.scale
        context = Context(
            batch.input_ids, batch.positions, batch.targets, cache=cache, slices=slices, loss_scale=loss_scale
        )
        context.tensor_rank, context.tensor_ranks = self.tensor_rank, self.tensor_ranks
        inputs, context.carry = self.received.unpacked(inputs) if self.received else (batch.input_ids, {})
        with self.autocast:
            logits = self.model.chunked_logits(inputs, context)
            logits.positions, logits.compile_backend = batch.positions, None if read else self.compile_backend
            logits.has_moving_numbers = self.objective.has_moving_numbers
            if batch.host_targets is not None and logits.targets is batch.targets and not self.static_shapes:
                logits.most_targets = int((batch.host_targets != IGNORED).sum())
            if self.sent:
                outputs = self.sent.packed(logits.features, context.carry)
            else:
                outputs = read(logits) if read else self._loss(logits, given or {}, slices)
        for name, values in context.reported:
            self.sums[f"train/{name}"].append(values.detach().sum())
        return outputs

    def _loss(self, logits: Logits, given: Mapping[str, Tensor], slices: "SlicedRows | None") -> Tensor:
        """Context-parallel ranks each find the whole rows' values, and answer for an equal share of them."""
        whole: Any = slices.whole_logits(logits) if slices else logits
        values = self.objective.losses(whole, **given)
        sums = {
            name: each.float().sum() * (self.weight / (slices.ranks if slices else 1)) for name, each in values.items()
        }
        for name in sorted(sums):
            self.sums[name if "/" in name else f"train/{name}"].append(sums[name].detach())
        return sums["loss"] * (self.scale * self.loss_divisor)
