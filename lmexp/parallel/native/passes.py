"""A step's forward and backward passes: one micro-batch after another, or through a pipeline."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lmexp.contracts import Batch
from lmexp.errors import UserError
from lmexp.models import LanguageModel, StagedModel
from lmexp.parallel.groups import ProcessGroups
from lmexp.parallel.micro_step import split
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.stages import connect_stages, score_through_stages


class Accumulation:
    def __init__(self, model: LanguageModel, spec: TrainSpec, size: int, before_pass: Callable[[bool], None]) -> None:
        self.model, self.hardware, self.size, self.before_pass = model, spec.hardware, size, before_pass

    def backward(self, batch: Batch, scale: float) -> Tensor:
        """The summed loss, after adding the gradients of `scale` times it."""
        losses = []
        parts = split(batch, self.size)
        for part in parts:
            self.before_pass(part is parts[-1])
            loss = self.model(part.input_ids, part.positions, part.targets)
            (loss * scale).backward()
            self.hardware.mark_step()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def score(self, batch: Batch) -> Tensor:
        return self.model(batch.input_ids, batch.positions, batch.targets, per_row=True)


class Pipeline:
    def __init__(
        self,
        model: StagedModel,
        spec: TrainSpec,
        groups: ProcessGroups,
        schedule: str,
        hidden_dtype: torch.dtype,
        before_last_backward: Callable[[], None],
    ) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        class Stage(PipelineStage):
            def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
                if bwd_chunk_id == dims.micro_batches - 1:
                    before_last_backward()
                return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

        dims = groups.dims
        self.model, self.hardware, self.hidden_dtype = model, spec.hardware, hidden_dtype
        self.line, self.group = groups.ranks_along("pp"), groups.group("pp")
        if self.group:
            connect_stages(self.group, groups.device)
        self.first, last = groups.stage == 0, groups.stage == len(dims.stages) - 1
        if not last:
            model.register_forward_hook(lambda module, inputs, hidden: hidden.to(hidden_dtype), prepend=True)
        # Given up front: to infer them, torch would run a pass that uses up the first step's dropout draws.
        ids = torch.empty(dims.micro_batch_size, spec.seq_len, dtype=torch.int64, device="meta")
        hidden = torch.empty(*ids.shape, model.width, dtype=hidden_dtype, device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        stage = Stage(
            model,
            groups.stage,
            len(dims.stages),
            spec.hardware.device,
            input_args=ids if self.first else hidden,
            output_args=loss if last else hidden,
            group=self.group,
        )
        self.schedule = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}[schedule](
            stage, dims.micro_batches, loss_fn=self._scaled, scale_grads=False
        )

    def backward(self, batch: Batch, scale: float) -> Tensor:
        """The summed loss on the last stage, and 0 on the others."""
        self.scale, self.loss_sum = scale, torch.zeros((), device=batch.targets.device)
        inputs = [batch.input_ids] if self.first else []
        positions: dict[str, Any] = {} if batch.positions is None else {"positions": batch.positions}
        try:
            self.schedule.step(*inputs, target=batch.targets, return_outputs=False, targets=batch.targets, **positions)
        except RuntimeError as error:  # a stage wraps what its forward pass raises
            if isinstance(error.__cause__, UserError):
                raise error.__cause__ from None
            raise
        self.hardware.mark_step()
        return self.loss_sum

    def score(self, batch: Batch) -> Tensor:
        return score_through_stages(self.model, batch, self.line, self.model.width, self.hidden_dtype, self.group)

    def _scaled(self, loss: Tensor, targets: Tensor) -> Tensor:
        self.loss_sum += loss.detach()
        return loss * self.scale
