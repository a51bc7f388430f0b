"""DeepSpeed's pipeline engine, running the same stages as the native pipeline."""

import io
from collections import deque
from collections.abc import Iterable
from contextlib import redirect_stdout

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lmexp.contracts import SavedState
from lmexp.parallel.deepspeed.strategy import EngineStrategy
from lmexp.parallel.materialise import materialise_shards
from lmexp.parallel.strategy import MicroBatch


class Stage(nn.Module):
    """This rank's part of the model as one layer. Every stage is given the rows, so only hidden states travel."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.waiting = module, deque[MicroBatch]()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.module(inputs, *self.waiting.popleft())


class PipelineStrategy(EngineStrategy):
    """The first stage alone updates a tied weight, and sends it to the last.

    DeepSpeed's own tying updates both copies, whose roundings differ, while a checkpoint holds only one.
    """

    def _build(self, saved: SavedState | None) -> nn.Module:
        materialise_shards(self.model, self.parameters, self.device, self.spec.initial_weight, saved, self.groups)
        self.ends, stage = self.groups.pipeline_ends(), self.groups.stage
        tied = [self.parameters[name] for name in self.tied if self.ends]
        self.trained_tied = [weight for weight in tied if weight.requires_grad]
        if stage == 0:
            self.other_bytes_per_step += sum(weight.nbytes for weight in self.trained_tied)
        else:
            self.parameters = {name: weight for name, weight in self.parameters.items() if name not in self.tied}

        self.stage = Stage(self.module)
        layers = [self.stage if each == stage else nn.Identity() for each in range(len(self.dims.stages))]
        with redirect_stdout(io.StringIO()):  # it prints its layers, whatever the log level
            module = deepspeed.PipelineModule(layers, num_stages=len(layers), partition_method="uniform")
        module.get_tied_weights_and_groups = self._tied_weights_and_groups
        return module

    def _tied_weights_and_groups(self) -> list[tuple[Tensor, dist.ProcessGroup | None]]:
        """The engine adds up their gradients before it reduces them, and would leave out a missing one."""
        for weight in self.trained_tied:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return [(weight, self.ends) for weight in self.trained_tied]

    def _run_step(self, micro_batches: Iterable[MicroBatch]) -> None:
        waiting = self.stage.waiting = deque(micro_batches)
        self.engine.micro_batches = len(waiting)
        self.engine.train_batch(iter([(batch.input_ids, None) for batch, _ in waiting]))
        self._send_tied()

    def _publish(self) -> None:
        super()._publish()
        self._send_tied()

    def _send_tied(self) -> None:
        for weight in self.trained_tied:
            dist.broadcast(weight.detach(), group=self.ends, group_src=0)
            weight.grad = None
