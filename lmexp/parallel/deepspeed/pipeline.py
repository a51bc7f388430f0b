"""DeepSpeed's pipeline engine, running the same stages as the native pipeline."""

import io
from collections import deque
from contextlib import redirect_stdout
from typing import cast

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lmexp.contracts import Batch
from lmexp.models import StagedModel
from lmexp.parallel.deepspeed.strategy import EngineStrategy, ReadWeight
from lmexp.parallel.stages import score_through_stages
from lmexp.parallel.traffic import stage_parameters


class Stage(nn.Module):
    """This rank's pieces as one layer. Every stage is given the rows, so only hidden states travel."""

    def __init__(self, model: StagedModel, hidden_dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.hidden_dtype = model, hidden_dtype

    def start_step(self, micro_batches: list[Batch], factor: float) -> None:
        self.waiting, self.factor = deque(micro_batches), factor
        self.loss_sum = torch.zeros((), device=micro_batches[0].targets.device)

    def forward(self, inputs: Tensor) -> Tensor:
        batch = self.waiting.popleft()
        outputs = self.model(inputs, batch.positions, batch.targets)
        if self.model.head is None:
            return outputs.to(self.hidden_dtype).contiguous()
        self.loss_sum += outputs.detach()
        return outputs * self.factor


class PipelineStrategy(EngineStrategy):
    """The first stage alone updates a tied weight, and sends it to the last.

    DeepSpeed's own tying updates both copies, whose roundings differ, while a checkpoint holds only one.
    """

    def _build(self, read: ReadWeight) -> nn.Module:
        model, dims, index = cast(StagedModel, self.model), self.dims, self.groups.stage
        last = len(dims.stages) - 1
        tied = stage_parameters(model, dims, 0).keys() & stage_parameters(model, dims, last).keys()
        own = stage_parameters(model, dims, index)
        self.parameters = {name: weight for name, weight in self.parameters.items() if weight in own}
        self.tied = [each for each in self.parameters.values() if each in tied and each.requires_grad]
        self.ends = self.groups.pipeline_ends()
        model.keep_stage(dims.stages[index], index == 0, index == last)
        for name, parameter in list(self.parameters.items()):
            self._fill(parameter, read(name))
            if index == last and parameter in tied:
                del self.parameters[name]
        if index == 0:
            self.bytes_per_step += sum(weight.nbytes for weight in self.tied)

        self.stage = Stage(model, self.spec.precision.weights)
        layers = [self.stage if each == index else nn.Identity() for each in range(last + 1)]
        with redirect_stdout(io.StringIO()):  # it prints its layers, whatever the log level
            module = deepspeed.PipelineModule(layers, num_stages=len(layers), partition_method="uniform")
        module.get_tied_weights_and_groups = self._tied_weights_and_groups
        return module

    def _tied_weights_and_groups(self) -> list[tuple[Tensor, dist.ProcessGroup | None]]:
        """The engine adds up their gradients before it reduces and clips, and would leave out a missing one."""
        for weight in self.tied:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return [(weight, self.ends) for weight in self.tied]

    def _run(self, micro_batches: list[Batch], factor: float) -> Tensor:
        self.stage.start_step(micro_batches, factor)
        self.engine.train_batch((batch.input_ids, None) for batch in micro_batches)
        for weight in self.tied:
            dist.broadcast(weight.detach(), group=self.ends, group_src=0)
            weight.grad = None
        return self.stage.loss_sum

    def _score(self, batch: Batch) -> Tensor:
        model, line = self.stage.model, self.groups.ranks_along("pp")
        return score_through_stages(model, batch, line, model.width, self.stage.hidden_dtype)
