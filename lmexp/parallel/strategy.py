"""The step that all strategies share: count the targets, scale the loss, clip the gradients, update."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from lmexp.console import warn
from lmexp.contracts import (
    IGNORED,
    Batch,
    SavedState,
    StepResult,
    derive_seed,
)
from lmexp.models import StagedModel
from lmexp.monitors import Statistic
from lmexp.monitors.observer import Observer
from lmexp.optim import Muon, set_lr_factor
from lmexp.optim.groups import has_modes, named_groups, optimizer_for, set_mode, takes_shards
from lmexp.optim.whole import Trial, WholeTensors
from lmexp.parallel.boundary import boundaries
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.ema import EvalWeights, WeightAverage
from lmexp.parallel.gradients.guards import LossScale, SpikeGuard
from lmexp.parallel.gradients.unused import UsedParameters
from lmexp.parallel.inference import Inference
from lmexp.parallel.materialise import as_saved, cast_parameters
from lmexp.parallel.optimizer_state import NamedOptimizerState
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.stages import filled_up, tied_across_stages
from lmexp.parallel.tallies import Tallies
from lmexp.parallel.teacher import FrozenModel
from lmexp.parallel.traffic import bytes_per_step
from lmexp.parallel.train_module import TrainModule
from lmexp.ranks import from_all_ranks, on_one_rank
from lmexp.shards import host_copy, is_distributed, local

MicroBatch = tuple[Batch, Mapping[str, Tensor]]
"""On the device: its rows, and what the objective is given beside their logits."""


class BaseStrategy(Inference, ABC):
    """A subclass shards and fills this rank's stage of the model, calls backward, and reduces the gradients."""

    parameters: dict[str, torch.nn.Parameter]  # those that this rank answers for, by canonical name
    averaged_over: int  # what the engine divides the gradients by. The loss is multiplied by it, to leave their sum
    loss_divisor = 1  # what the engine also divides the loss by, before the backward pass

    def __init__(self, spec: TrainSpec, dims: ParallelDims, autocast_cache: bool = True) -> None:
        super().__init__(spec, dims)
        groups = self.groups
        self.share, self.replica, self.peers = groups.share, groups.replica, groups.group("replica")
        self.dp_group = groups.group("dp_replicate", "dp_shard", host_only=dims.zero_stage > 0)
        self.replica_group = groups.group("pp", "dp_replicate", "dp_shard", "tp")
        self.loss_scale = LossScale(enabled=spec.precision.compute == torch.float16)
        self.spikes = SpikeGuard(spec.skip_spikes, spec.skip_steps)
        self.micro_batches, self.other_bytes_per_step = dims.micro_batches, 0

        # These need the whole model, so they come before a pipeline cuts it.
        sizes = (spec.global_batch_size, *spec.ramp_batch_sizes)
        counts = {dims.micro_batches_of(size // self.share.stride) for size in sizes}
        self.traffic = {each: bytes_per_step(spec, replace(dims, micro_batches=each), groups.stage) for each in counts}
        self.canonical_names = self.model.canonical_names()
        self.param_groups = named_groups(self.model, spec.decay_norms_and_biases, spec.param_groups)
        self.trial = Trial(spec.optimizer, self.model, self.param_groups, self.device)
        self.tied = tied_across_stages(self.model, dims)
        self.used = UsedParameters(self.model)

        cast_parameters(self.model, spec.precision.weights)
        first, last = groups.stage == 0, groups.stage == len(dims.stages) - 1
        if len(dims.stages) > 1:
            cast(StagedModel, self.model).keep_stage(dims.stages[groups.stage], first, last)
        self.tallies = Tallies(self.model, self.dp_group, self.device)
        autocast = spec.precision.autocast(self.device, autocast_cache)
        ends = boundaries(self.model, spec.findings.carried, dims.stages, self.hidden_dtype)
        self.module = TrainModule(self.model, self.objective, autocast, *ends[groups.stage : groups.stage + 2])
        self.module.tensor_rank, self.module.tensor_ranks = groups.tp_rank, dims.tp
        self.module.compile_backend = spec.hardware.compile_backend if spec.compile else None
        self.module.static_shapes = spec.hardware.static_shapes
        self.module.train(self.objective.dropout)
        if isinstance(self.objective.component, torch.nn.Module) and not self.objective.has_parameters:
            self.objective.component.to(self.device)
        self.teacher = spec.teacher and FrozenModel(spec.teacher, spec, groups, lambda: self.pp_group)

    @abstractmethod
    def _run_step(self, micro_batches: Iterable[MicroBatch]) -> None:
        """Call the module and backward on each micro-batch, reduce the gradients, and then call `_update`."""

    @property
    def bytes_per_step(self) -> int:
        return self.traffic[self.micro_batches] + self.other_bytes_per_step

    def train_step(self, batch: Batch, step: int, lr_factor: float) -> StepResult:
        self.step, (self.targets, tokens, examples) = step, self._count(batch)
        self.observer = Observer(self.spec.monitors_at(step) if self.spec.monitors_at else [])
        if self.observer.needs_activations:
            self._observe_activations(self.observer, batch)
        self.micro_batches = self.dims.micro_batches_of(len(batch.input_ids))
        if len(self.dims.stages) > 1:
            batch = filled_up(batch, self.micro_batches * self.micro_batch_size)
        scale = self.loss_scale.scale * self.averaged_over / max(self.targets, 1)
        self.module.start_step(scale, self.loss_divisor, self.targets / max(examples, 1))
        set_lr_factor(self.optimizer, lr_factor)
        # Dropout differs by step, tokens and stage, and agrees between tensor-parallel ranks.
        tokens_seen = self.share.first + self.share.stride * self.groups.cp_rank
        self.spec.hardware.seed(derive_seed(self.spec.seed, "forward", step, tokens_seen, self.groups.stage))
        self._run_step(self._micro_batches(batch))
        self.tallies.after_step(updated=math.isfinite(self.grad_norm) and not self.reason_to_skip)
        backed_off = self.loss_scale.update(math.isfinite(self.grad_norm))
        return StepResult(self.loss_sum, self.targets, tokens, self.grad_norm, backed_off, bool(self.reason_to_skip))

    def finish_step(self, result: StepResult) -> StepResult:
        if self.ema and math.isfinite(result.grad_norm) and not result.skipped:
            self.ema.update()
        self.observer.after_update(self.optimized, self.copies_in_all_replicas)
        if not (self.model.reports_values or self.observer.monitors) and self.objective.is_cross_entropy:
            return result
        sums = {name: torch.stack(each).sum() for name, each in self.module.sums.items()}
        totals = torch.stack(list(sums.values())).tolist() if sums else []  # in one wait
        logged = {name: Statistic("per target", each / self.dims.tp) for name, each in zip(sums, totals, strict=True)}
        logged |= self.tallies.statistics
        return result._replace(statistics={**logged, **self.objective.report(), **self.observer.statistics})

    def _micro_batches(self, batch: Batch) -> Iterator[MicroBatch]:
        """The objective's inputs are made as each comes up, since a teacher's are large."""
        on_device = batch.to(self.device).split(self.micro_batch_size)
        for rows, own in zip(batch.split(self.micro_batch_size), on_device, strict=True):
            given = self.objective.inputs(rows)
            yield own, {name: each.to(self.device, non_blocking=True) for name, each in given.items()}

    def once(self, function: Callable[[], Any]) -> Any:
        return on_one_rank(function, self.groups.group("pp", "cp", "tp", host_only=True))

    def weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.parameters.items() if weight.requires_grad} | self.tallies.moving

    def saved_weights(self) -> dict[str, Tensor]:
        base = self.spec.adapted.frozen_shapes if self.spec.adapted else {}
        saved = self._weights_to_save([name for name in self.parameters if name not in base])
        moved = {name: weight for name, weight in self.tallies.weights.items() if name not in base}
        return {name: as_saved(weight) for name, weight in saved.items()} | moved

    def state(self) -> dict[str, Any]:
        with self.versions[""]():
            weights = self.saved_weights().items()
            model = {f"model/{name}": host_copy(each) if self.eval_weights else each for name, each in weights}
        return (
            model
            | (self.eval_weights.state() if self.eval_weights else {})
            | {f"optimizer/{key}": value for key, value in self.optimizer_state.entries().items()}
            | self.loss_scale.state()
            | self.spikes.state()
            | self.tallies.state()
            | {f"objective/{name}": value for name, value in self.objective.state().items()}
            | (self.ema.state() if self.ema else {})
        )

    def _weights_to_save(self, names: list[str]) -> Mapping[str, Tensor]:
        return {name: self.parameters[name] for name in names}

    def _publish(self) -> None:
        """Have the model take up a change to the weights that the optimizer was given."""
        return

    def _stage_parameters(self) -> dict[str, torch.nn.Parameter]:
        return {self.canonical_names[name]: weight for name, weight in self.model.named_parameters()}

    def _start_optimizer(self, weights: Mapping[str, Tensor], copies: dict[str, int]) -> Mapping[str, Tensor]:
        """Returns what the optimizer was given. `copies` says how many ranks of the replica hold each gradient."""
        self.optimized, self.copies = weights, copies
        self.copies_in_all_replicas = {name: count * self.dims.replicas for name, count in copies.items()}
        factory, group = self.spec.optimizer, self.groups.group("dp_replicate", "dp_shard", "tp")
        self.wholes = None
        is_spread = any(map(is_distributed, weights.values())) or (group and not self.dims.zero_stage)
        if is_spread and not takes_shards(factory) and self.trial.takes_plain_tensors:
            self.wholes = WholeTensors(weights, group, self.device, all(from_all_ranks(self.trial.divides)))
            self.other_bytes_per_step += self.wholes.bytes_per_step
            weights = self.wholes.owned
            if not weights:
                factory = cast(Any, partial(torch.optim.SGD))  # which can do without parameters
        self.optimizer = optimizer_for(weights, self.param_groups, factory)
        self.has_modes = any(from_all_ranks(has_modes(self.optimizer))) if self.wholes else has_modes(self.optimizer)
        if isinstance(self.optimizer, Muon):
            if self.dims.offload:
                self.optimizer.orthogonalise_on(self.device)
            elif self.spec.compile and self.spec.hardware.runs_triton(self.device.type):
                self.optimizer.compile_with(self.spec.hardware.compile_backend)
            if group:
                self.optimizer.share_work(group)
                self.other_bytes_per_step += self.optimizer.bytes_per_step
        return weights

    def _change_weights(self, function: Callable[[], Any]) -> None:
        """By a method of the optimizer."""
        if self.wholes:
            self.wholes.update(function)
        else:
            function()

    def _set_mode(self, mode: str) -> None:
        self._change_weights(partial(set_mode, self.optimizer, mode))

    def _restore(self, optimizer_state: NamedOptimizerState, saved: SavedState | None) -> None:
        self.optimizer_state = optimizer_state
        self.versions: dict[str, Callable[[], AbstractContextManager]] = {"": nullcontext}
        self.ema = self.eval_weights = None
        if self.has_modes:
            self._set_mode("train")
            self.eval_weights = EvalWeights(self.optimized, optimizer_state, self._publish)
            self.versions[""] = partial(self.eval_weights.in_use, self._set_mode)
        self.tallies.load(saved, self.spec.initial_weight)
        if self.spec.ema_decay is not None:
            self.ema = WeightAverage(self.spec.ema_decay, self.optimized, optimizer_state, self._publish)
            self.versions["ema/"] = self.ema.in_use
        if saved is not None:
            optimizer_state.load(saved.under("optimizer/"))
            self.loss_scale.load(saved)
            self.spikes.load(saved)
            if self.ema:
                self.ema.load(saved)
            if self.eval_weights:
                self.eval_weights.load(saved)

    def _count(self, batch: Batch) -> list[int]:
        """Of all data-parallel ranks, on the host. Dividing by a rank's own count would weigh rows unevenly."""
        counts = torch.tensor([int((batch.targets != IGNORED).sum()), batch.tokens, self.objective.count(batch)])
        if self.dp_group:
            dist.all_reduce(counts, group=self.dp_group)
        return (counts // self.dims.cp).tolist()

    def _update(self, overflow: bool = False) -> None:
        """Unscale, clip and take the optimizer's step, unless it is to be skipped or a gradient is not finite.

        `overflow` says that the engine has already found such a gradient, and dropped them all.
        """
        gradients = {name: local(weight.grad) for name, weight in self.optimized.items() if weight.grad is not None}
        zero = torch.zeros((), device=self.device)
        loss = torch.stack(self.module.sums.pop("train/loss", [zero])).sum() / self.dims.tp
        squared_norm = self._squared_norm(gradients) if gradients else zero + (math.inf if overflow else 0)
        flags = self.used.take_flags().to(self.device, non_blocking=True)
        totals = torch.cat([torch.stack([loss, squared_norm]), flags])
        if self.replica_group:
            dist.all_reduce(totals, group=self.replica_group)
        self.loss_sum, squared_total, *users = totals.tolist()  # the one wait for the device in a native step
        self.grad_norm = math.sqrt(squared_total) / self.loss_scale.scale

        for name in self.used.unused(users) & self.optimized.keys():
            self.optimized[name].grad = None
        self.observer.gradients(self.optimized, self.loss_scale.scale, self.copies_in_all_replicas)
        self.reason_to_skip = self.spikes.reason_to_skip(
            self.step, self.loss_sum / max(self.targets, 1), self.grad_norm
        )
        self.observer.before_update(self.optimized)
        if self.reason_to_skip is None and math.isfinite(self.grad_norm):
            self._step_optimizer(list(gradients.values()))
        if self.reason_to_skip and self.groups.leads_replica:
            warn(f"The update of step {self.step} is skipped, since {self.reason_to_skip}.")
        for weight in self.optimized.values():
            weight.grad = None

    def _step_optimizer(self, gradients: list[Tensor]) -> None:
        clipped = min(1.0, (self.spec.clip_norm or math.inf) / (self.grad_norm + 1e-6))
        if gradients and (factor := clipped / self.loss_scale.scale) != 1:
            torch._foreach_mul_(gradients, factor)
        # Ranks that hold copies of a shard must round it alike, or the copies would drift apart.
        self.spec.hardware.seed(
            derive_seed(self.spec.seed, "update", self.step, self.replica, self.groups.dp_shard_rank)
        )
        self._change_weights(self.optimizer.step)
        self.spec.hardware.mark_step()

    def _squared_norm(self, gradients: dict[str, Tensor]) -> Tensor:
        """This rank's part of it. torch's `clip_grad_norm_` fails where tensor parallelism mixes meshes."""
        norms = torch.stack(torch._foreach_norm(list(gradients.values()), 2, dtype=torch.float32))
        copies = torch.tensor([self.copies[name] for name in gradients], dtype=torch.float32)
        return (norms.square() / copies.to(norms.device, non_blocking=True)).sum().to(self.device, non_blocking=True)
