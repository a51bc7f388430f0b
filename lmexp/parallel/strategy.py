"""The step that all strategies share: count the targets, scale the loss, clip the gradients, update."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from lmexp.contracts import IGNORED, Batch, SavedState, StepResult, derive_seed
from lmexp.models import StagedModel
from lmexp.optim import Muon, set_lr_factor
from lmexp.optim.groups import named_groups, optimizer_for
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.gradients.loss_scale import LossScale
from lmexp.parallel.gradients.unused import UsedParameters
from lmexp.parallel.groups import ProcessGroups
from lmexp.parallel.materialise import as_saved, cast_parameters
from lmexp.parallel.micro_step import MicroStep
from lmexp.parallel.optimizer_state import NamedOptimizerState
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.stages import score_through_stages, tied_across_stages
from lmexp.parallel.traffic import bytes_per_step
from lmexp.shards import local


class BaseStrategy(ABC):
    """A subclass shards and fills this rank's stage of the model, calls backward, and reduces the gradients."""

    parameters: dict[str, torch.nn.Parameter]  # those that this rank answers for, by canonical name
    averaged_over: int  # what the engine divides the gradients by. The loss is multiplied by it, to leave their sum
    pp_group: dist.ProcessGroup | None = None  # the one in which the engine sends hidden states; None is the default

    def __init__(self, spec: TrainSpec, dims: ParallelDims, autocast_cache: bool = True) -> None:
        self.spec, self.dims, self.model, self.device = spec, dims, spec.model, spec.hardware.device
        self.groups = groups = ProcessGroups(dims, self.device)
        self.share, self.replica, self.peers = groups.share, groups.replica, groups.group("replica")
        self.dp_group = groups.group("dp_replicate", "dp_shard", host_only=dims.zero_stage > 0)
        self.replica_group = groups.group("pp", "dp_replicate", "dp_shard", "tp")
        self.micro_batch_size = dims.micro_batch_size
        self.loss_scale = LossScale(enabled=spec.precision.compute == torch.float16)

        # These need the whole model, so they come before a pipeline cuts it.
        self.bytes_per_step = bytes_per_step(spec, dims, groups.stage)
        self.canonical_names = self.model.canonical_names()
        self.param_groups = named_groups(self.model, spec.decay_norms_and_biases)
        self.tied = tied_across_stages(self.model, dims)
        self.used = UsedParameters(self.model)

        cast_parameters(self.model, spec.precision.weights)
        first, last = groups.stage == 0, groups.stage == len(dims.stages) - 1
        if len(dims.stages) > 1:
            cast(StagedModel, self.model).keep_stage(dims.stages[groups.stage], first, last)
        self.hidden_dtype = (dims.param_dtype or spec.precision.compute) if dims.zero_stage else spec.precision.weights
        autocast = spec.precision.autocast(self.device, autocast_cache)
        self.micro_step = MicroStep(self.model, autocast, None if last else self.hidden_dtype)
        self.model.train()

    @abstractmethod
    def _run_step(self, batch: Batch) -> None:
        """Call the model and backward on each micro-batch, reduce the gradients, and then call `_update`."""

    def train_step(self, batch: Batch, step: int, lr_factor: float) -> StepResult:
        targets, tokens = self._count_targets_and_tokens(batch)
        self.micro_step.start_step(self.loss_scale.scale * self.averaged_over / max(targets, 1))
        self.step = step
        set_lr_factor(self.optimizer, lr_factor)
        # Dropout differs by step, rows and stage, and agrees between tensor-parallel ranks.
        self.spec.hardware.seed(derive_seed(self.spec.seed, "forward", step, self.share.first, self.groups.stage))
        self._run_step(batch.to(self.device))
        backed_off = self.loss_scale.update(math.isfinite(self.grad_norm))
        return StepResult(self.loss_sum, targets, tokens, self.grad_norm, backed_off)

    @torch.no_grad()
    def score(self, batch: Batch) -> Tensor:
        self.model.eval()
        losses = score_through_stages(self.model, batch.to(self.device), self.groups, self.hidden_dtype, self.pp_group)
        self.spec.hardware.mark_step()  # or all of an eval's batches would make one graph
        self.model.train()
        return losses if self.groups.tp_rank == 0 else torch.zeros_like(losses)

    def weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.parameters.items() if weight.requires_grad}

    def state(self) -> dict[str, Any]:
        return (
            {f"model/{name}": as_saved(weight) for name, weight in self._weights_to_save().items()}
            | {f"optimizer/{key}": value for key, value in self.optimizer_state.entries().items()}
            | self.loss_scale.state()
        )

    def _weights_to_save(self) -> Mapping[str, Tensor]:
        return self.parameters

    def _stage_parameters(self) -> dict[str, torch.nn.Parameter]:
        return {self.canonical_names[name]: weight for name, weight in self.model.named_parameters()}

    def _start_optimizer(self, weights: Mapping[str, Tensor], copies: dict[str, int]) -> None:
        """`copies` says how many ranks of the replica hold the same gradient for each of `weights`."""
        self.optimized, self.copies = weights, copies
        self.optimizer = optimizer_for(weights, self.param_groups, self.spec.optimizer)
        if isinstance(self.optimizer, Muon):
            if self.dims.offload:
                self.optimizer.orthogonalise_on(self.device)
            if group := self.groups.group("dp_replicate", "dp_shard", "tp"):
                self.optimizer.share_work(group)
                self.bytes_per_step += self.optimizer.bytes_per_step

    def _restore(self, optimizer_state: NamedOptimizerState, saved: SavedState | None) -> None:
        self.optimizer_state = optimizer_state
        if saved is not None:
            optimizer_state.load(saved.under("optimizer/"))
            self.loss_scale.load(saved)

    def _count_targets_and_tokens(self, batch: Batch) -> list[int]:
        """Of all data-parallel ranks, on the host. Dividing by a rank's own count would weigh rows unevenly."""
        counts = torch.tensor([int((batch.targets != IGNORED).sum()), batch.tokens])
        if self.dp_group:
            dist.all_reduce(counts, group=self.dp_group)
        return counts.tolist()

    def _update(self, overflow: bool = False) -> None:
        """Unscale, clip and take the optimizer's step, unless a gradient on any rank is not finite.

        `overflow` says that the engine has already found such a gradient, and dropped them all.
        """
        gradients = {name: local(weight.grad) for name, weight in self.optimized.items() if weight.grad is not None}
        zero = torch.zeros((), device=self.device)
        loss = torch.stack(self.micro_step.losses or [zero]).sum() / self.dims.tp
        squared_norm = self._squared_norm(gradients) if gradients else zero + (math.inf if overflow else 0)
        flags = self.used.take_flags().to(self.device, non_blocking=True)
        totals = torch.cat([torch.stack([loss, squared_norm]), flags])
        if self.replica_group:
            dist.all_reduce(totals, group=self.replica_group)
        self.loss_sum, squared_total, *users = totals.tolist()  # the one wait for the device in a native step
        self.grad_norm = math.sqrt(squared_total) / self.loss_scale.scale

        for name in self.used.unused(users) & self.optimized.keys():
            self.optimized[name].grad = None
        if math.isfinite(self.grad_norm):
            clipped = min(1.0, (self.spec.clip_norm or math.inf) / (self.grad_norm + 1e-6))
            if gradients and (factor := clipped / self.loss_scale.scale) != 1:
                torch._foreach_mul_(list(gradients.values()), factor)
            # Ranks that hold copies of a shard must round it alike, or the copies would drift apart.
            seed = derive_seed(self.spec.seed, "update", self.step, self.replica, self.groups.dp_shard_rank)
            self.spec.hardware.seed(seed)
            self.optimizer.step()
            self.spec.hardware.mark_step()
        for weight in self.optimized.values():
            weight.grad = None

    def _squared_norm(self, gradients: dict[str, Tensor]) -> Tensor:
        """This rank's part of it. torch's `clip_grad_norm_` fails where tensor parallelism mixes meshes."""
        norms = torch.stack(torch._foreach_norm(list(gradients.values()), 2, dtype=torch.float32))
        copies = torch.tensor([self.copies[name] for name in gradients], dtype=torch.float32)
        return (norms.square() / copies.to(norms.device, non_blocking=True)).sum().to(self.device, non_blocking=True)
