"""What the ZeRO and pipeline strategies share: one engine, and the step around it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lmexp.contracts import Batch, SavedState, StepResult
from lmexp.optim.groups import Group, named_groups, optimizer_for
from lmexp.parallel.block_order import BlockOrder
from lmexp.parallel.blocks import tune_blocks
from lmexp.parallel.deepspeed.library import on_device
from lmexp.parallel.deepspeed.updates import ShardedUpdate, WholeUpdate
from lmexp.parallel.layout import Grid, Workload
from lmexp.parallel.loss_scale import LossScale
from lmexp.parallel.micro_batches import count_targets_and_tokens, seed_forward, split
from lmexp.parallel.ranks import Ranks
from lmexp.parallel.traffic import bytes_per_step
from lmexp.parallel.unused import UsedParameters

ReadWeight = Callable[[str], Tensor]


class EngineStrategy(ABC):
    replica = 0
    peers: dist.ProcessGroup | None = None

    def __init__(self, workload: Workload, grid: Grid, config: dict[str, Any], saved: SavedState | None) -> None:
        self.workload, self.grid, self.config, self.model = workload, grid, config, workload.model
        self.device = workload.hardware.device
        self.ranks = Ranks(grid, self.device)
        self.share, self.micro_batch_size = self.ranks.share, grid.micro_batch_size
        self.bytes_per_step = bytes_per_step(workload, grid, self.ranks.stage)
        self.data_group = self.ranks.group("replicate", "shard")
        self.loss_scale = LossScale() if workload.precision.compute == torch.float16 else None
        self.parameters = dict(self.model.named_parameters())  # a subclass keeps those that this rank updates
        groups, used = named_groups(self.model, workload.decay_norms_and_biases), UsedParameters(self.model)
        canonical = self.model.canonical_names()

        # DeepSpeed would make its own copy of each group, and first use some of them in mid-step.
        # Its own way to list a group's ranks never ends for the default group.
        ours: Any = {"new_group": self.ranks.new_group, "get_all_ranks_from_group": dist.get_process_group_ranks}
        with on_device(workload.hardware), patch.multiple(deepspeed.comm, **ours):
            deepspeed.init_distributed()
            module = self._build(workload.initial_weight if saved is None else saved.under("model/").read)
            self._tune_model()
            self.update = self._start_engine(module, groups, used)
        self.engine = self.update.engine
        used.watch({canonical[name]: weight for name, weight in self.model.named_parameters()})
        if grid.zero_stage == 3 and self.data_group:
            BlockOrder(self.model, self.data_group)
        if saved is not None:
            self.update.load(saved.under("optimizer/"))
            if self.loss_scale:
                self.loss_scale.load(saved)

    @abstractmethod
    def _build(self, read: ReadWeight) -> nn.Module:
        """Give this rank's part of the model its values, and return the module that the engine runs."""

    @abstractmethod
    def _run(self, micro_batches: list[Batch], factor: float) -> Tensor:
        """Update on the gradients of `factor` times each loss. Returns this rank's summed loss."""

    @abstractmethod
    def _score(self, batch: Batch) -> Tensor: ...

    def train_step(self, batch: Batch, step: int, lr_factor: float) -> StepResult:
        targets, tokens = count_targets_and_tokens(batch, self.data_group)
        seed_forward(self.workload, step, self.share, self.ranks.stage)
        factor = self.update.prepare(step, lr_factor, self.loss_scale.scale if self.loss_scale else 1.0)
        factor *= self.grid.data_ranks * self.grid.micro_batches / max(targets, 1)  # DeepSpeed averages both
        with on_device(self.workload.hardware):
            loss = self._run(split(batch.to(self.device), self.micro_batch_size), factor)
        dist.all_reduce(loss)
        norm = self.update.grad_norm
        backed_off = self.loss_scale is not None and self.loss_scale.update(math.isfinite(norm))
        return StepResult(loss.item(), targets, tokens, norm, backed_off)

    @torch.no_grad()
    def score(self, batch: Batch) -> Tensor:
        self.engine.eval()
        with on_device(self.workload.hardware):
            losses = self._score(batch.to(self.device))
        self.engine.train()
        return losses

    def weights(self) -> dict[str, Tensor]:
        return self.update.weights()

    def state(self) -> dict[str, Any]:
        return (
            {f"model/{name}": weight.detach() for name, weight in self.weights().items()}
            | {f"optimizer/{key}": value for key, value in self.update.entries().items()}
            | (self.loss_scale.state() if self.loss_scale else {})
        )

    def _fill(self, parameter: nn.Parameter, whole: Tensor) -> None:
        """Swapped in place, which keeps tied weights tied."""
        value = whole.to(self.device, self.workload.precision.weights, copy=True)
        torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))

    def _tune_model(self) -> None:
        model, precision = self.model, self.workload.precision
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        tune_blocks(model, self.workload)
        mixed = precision.compute != precision.weights
        # Autocast's cache would end each forward pass holding a copy of all that ZeRO 3 had released.
        autocast = torch.autocast(self.device.type, precision.compute, mixed, cache_enabled=False)
        model.forward = autocast(model.forward)  # type: ignore[method-assign]
        model.train()

    def _start_engine(
        self, module: nn.Module, groups: list[Group], used: UsedParameters
    ) -> WholeUpdate | ShardedUpdate:
        workload, config, parameters = self.workload, self.config, self.parameters
        if self.grid.zero_stage:
            return ShardedUpdate(module, groups, config, parameters, workload, used)
        optimizer = optimizer_for(parameters, groups, workload.optimizer)
        if hasattr(optimizer, "share_work") and self.data_group:
            optimizer.share_work(self.data_group)
        self.bytes_per_step += getattr(optimizer, "bytes_per_step", 0)
        return WholeUpdate(module, optimizer, config, parameters, workload, used, self.ranks.group("pipeline"))
