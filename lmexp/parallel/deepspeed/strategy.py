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
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.gradients.loss_scale import LossScale
from lmexp.parallel.gradients.unused import UsedParameters
from lmexp.parallel.groups import ProcessGroups
from lmexp.parallel.micro_step import count_targets_and_tokens, seed_forward, split
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.traffic import bytes_per_step

ReadWeight = Callable[[str], Tensor]


class EngineStrategy(ABC):
    replica = 0
    peers: dist.ProcessGroup | None = None

    def __init__(self, spec: TrainSpec, dims: ParallelDims, config: dict[str, Any], saved: SavedState | None) -> None:
        self.spec, self.dims, self.config, self.model = spec, dims, config, spec.model
        self.device = spec.hardware.device
        self.groups = ProcessGroups(dims, self.device)
        self.share, self.micro_batch_size = self.groups.share, dims.micro_batch_size
        self.bytes_per_step = bytes_per_step(spec, dims, self.groups.stage)
        self.dp_group = self.groups.group("dp_replicate", "dp_shard")
        self.loss_scale = LossScale() if spec.precision.compute == torch.float16 else None
        self.parameters = dict(self.model.named_parameters())  # a subclass keeps those that this rank updates
        param_groups, used = named_groups(self.model, spec.decay_norms_and_biases), UsedParameters(self.model)
        canonical = self.model.canonical_names()

        # DeepSpeed would make its own copy of each group, and first use some of them in mid-step.
        # Its own way to list a group's ranks never ends for the default group.
        ours: Any = {"new_group": self.groups.new_group, "get_all_ranks_from_group": dist.get_process_group_ranks}
        with on_device(spec.hardware), patch.multiple(deepspeed.comm, **ours):
            deepspeed.init_distributed()
            module = self._build(spec.initial_weight if saved is None else saved.under("model/").read)
            self._tune_model()
            self.update = self._start_engine(module, param_groups, used)
        self.engine = self.update.engine
        used.watch({canonical[name]: weight for name, weight in self.model.named_parameters()})
        if dims.zero_stage == 3 and self.dp_group:
            BlockOrder(self.model, self.dp_group)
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
        targets, tokens = count_targets_and_tokens(batch, self.dp_group)
        seed_forward(self.spec, step, self.share, self.groups.stage)
        factor = self.update.prepare(step, lr_factor, self.loss_scale.scale if self.loss_scale else 1.0)
        factor *= self.dims.dp_size * self.dims.micro_batches / max(targets, 1)  # DeepSpeed averages both
        with on_device(self.spec.hardware):
            loss = self._run(split(batch.to(self.device), self.micro_batch_size), factor)
        dist.all_reduce(loss)
        norm = self.update.grad_norm
        backed_off = self.loss_scale is not None and self.loss_scale.update(math.isfinite(norm))
        return StepResult(loss.item(), targets, tokens, norm, backed_off)

    @torch.no_grad()
    def score(self, batch: Batch) -> Tensor:
        self.engine.eval()
        with on_device(self.spec.hardware):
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
        value = whole.to(self.device, self.spec.precision.weights, copy=True)
        torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))

    def _tune_model(self) -> None:
        model, precision = self.model, self.spec.precision
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        tune_blocks(model, self.spec)
        mixed = precision.compute != precision.weights
        # Autocast's cache would end each forward pass holding a copy of all that ZeRO 3 had released.
        autocast = torch.autocast(self.device.type, precision.compute, mixed, cache_enabled=False)
        model.forward = autocast(model.forward)  # type: ignore[method-assign]
        model.train()

    def _start_engine(
        self, module: nn.Module, param_groups: list[Group], used: UsedParameters
    ) -> WholeUpdate | ShardedUpdate:
        spec, config, parameters = self.spec, self.config, self.parameters
        if self.dims.zero_stage:
            return ShardedUpdate(module, param_groups, config, parameters, spec, used)
        optimizer = optimizer_for(parameters, param_groups, spec.optimizer)
        if hasattr(optimizer, "share_work") and self.dp_group:
            optimizer.share_work(self.dp_group)
        self.bytes_per_step += getattr(optimizer, "bytes_per_step", 0)
        return WholeUpdate(module, optimizer, config, parameters, spec, used, self.groups.group("pp"))
