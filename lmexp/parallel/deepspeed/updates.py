"""The optimizer's side of an engine: whole parameters under ZeRO 0, flat partitions under ZeRO 1 to 3."""

import math
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lmexp.contracts import SavedState
from lmexp.optim import set_lr_factor
from lmexp.parallel.deepspeed.partitions import Partitions
from lmexp.parallel.gradients import clip_factor, squared_norm
from lmexp.parallel.layout import Workload
from lmexp.parallel.micro_batches import seed_update
from lmexp.parallel.optimizer_state import NamedOptimizerState


class WholeUpdate:
    """The engine's optimizer under ZeRO 0, where DeepSpeed reports no norm and skips no bad step."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        config: dict[str, Any],
        parameters: dict[str, nn.Parameter],
        workload: Workload,
        stages: dist.ProcessGroup | None,
    ) -> None:
        self.optimizer, self.parameters, self.workload, self.stages = optimizer, parameters, workload, stages
        self.param_groups = optimizer.param_groups
        self.engine = deepspeed.initialize(model=module, optimizer=lambda _: self, config=config)[0]
        state = NamedOptimizerState(optimizer, parameters)
        self.entries, self.load = state.entries, state.load

    def prepare(self, step: int, lr_factor: float, loss_scale: float) -> float:
        """Returns what the caller has to multiply the loss by."""
        self.step_number, self.loss_scale = step, loss_scale
        set_lr_factor(self.optimizer, lr_factor)
        return loss_scale

    def step(self) -> None:
        """The engine calls this once the gradients are reduced."""
        gradients = [each.grad for each in self.parameters.values() if each.grad is not None]
        squared = squared_norm(gradients, torch.ones((), device=self.engine.device))
        if self.stages:
            dist.all_reduce(squared, group=self.stages)
        self.grad_norm = math.sqrt(squared.item()) / self.loss_scale
        if math.isfinite(self.grad_norm):
            if (factor := clip_factor(self.grad_norm, self.workload.clip_norm) / self.loss_scale) != 1:
                torch._foreach_mul_(gradients, factor)
            seed_update(self.workload, self.step_number)
            self.optimizer.step()

    def weights(self) -> dict[str, Tensor]:
        return dict(self.parameters)


class ShardedUpdate:
    """DeepSpeed's ZeRO optimizer, which scales the loss, clips, and skips a bad step by itself."""

    def __init__(
        self, module: nn.Module, optimizer: Optimizer, config: dict[str, Any], parameters: dict[str, nn.Parameter]
    ) -> None:
        _merge_groups(optimizer)
        self.engine, self.zero, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
        self.partitions = Partitions(self.zero, parameters)

    def prepare(self, step: int, lr_factor: float, loss_scale: float) -> float:
        set_lr_factor(self.zero.optimizer, lr_factor)
        self.zero.override_loss_scale(loss_scale)
        return 1.0

    @property
    def grad_norm(self) -> float:
        return math.inf if self.zero.overflow else float(self.engine.get_global_grad_norm())

    def weights(self) -> dict[str, Tensor]:
        return self.partitions.weights()

    def entries(self) -> dict[str, Any]:
        return self.partitions.entries()

    def load(self, saved: SavedState) -> None:
        self.partitions.load(saved)


def _merge_groups(optimizer: Optimizer) -> None:
    """One per rate of weight decay: each group costs collectives, and all stages need equally many."""
    merged: dict[float | None, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        first = merged.setdefault(group.get("weight_decay"), group)
        if first is not group:
            first["params"] += group["params"]
    optimizer.param_groups = list(merged.values())
