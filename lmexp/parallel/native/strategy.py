"""The strategy behind every native layout."""

import math
from collections import Counter
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from lmexp.contracts import Batch, SavedState, StepResult
from lmexp.models import StagedModel
from lmexp.optim import Muon, set_lr_factor
from lmexp.optim.groups import Group, named_groups, optimizer_for
from lmexp.parallel.block_order import BlockOrder
from lmexp.parallel.blocks import tune_blocks
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.gradients.loss_scale import LossScale
from lmexp.parallel.gradients.reducer import GradientReducer, clip_factor, squared_norm
from lmexp.parallel.gradients.unused import GatheredGradients, UsedParameters
from lmexp.parallel.groups import ProcessGroups
from lmexp.parallel.materialise import allocate, as_saved, cast_parameters, fill, restore
from lmexp.parallel.micro_step import count_targets_and_tokens, seed_forward, seed_update
from lmexp.parallel.native.passes import Accumulation, Pipeline
from lmexp.parallel.optimizer_state import NamedOptimizerState
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.traffic import bytes_per_step, stage_parameters
from lmexp.shards import local, shard_count


class NativeStrategy:
    def __init__(self, spec: TrainSpec, dims: ParallelDims, schedule: str, saved: SavedState | None) -> None:
        self.spec, self.dims, self.model = spec, dims, spec.model
        self.device = spec.hardware.device
        self.groups = groups = ProcessGroups(dims, self.device)
        self.share, self.replica, self.peers = groups.share, groups.replica, groups.group("replica")
        self.micro_batch_size = dims.micro_batch_size
        self.bytes_per_step = bytes_per_step(spec, dims, groups.stage)
        self.dp_group = groups.group("dp_replicate", "dp_shard", host_only=dims.zero_stage > 0)
        self.replica_group = groups.group("pp", "dp_replicate", "dp_shard", "tp")

        tied = self._tied_across_stages()
        canonical = self.model.canonical_names()
        param_groups = named_groups(self.model, spec.decay_norms_and_biases)
        self.used = UsedParameters(self.model)
        shared_by_heads = self._distribute()
        self.parameters = {canonical[name]: weight for name, weight in self.model.named_parameters()}
        if dims.zero_stage:
            GatheredGradients(self.model, canonical, self.used)
        else:
            self.used.watch(self.parameters)
        if dims.zero_stage and self.dp_group:
            BlockOrder(self.model, self.dp_group)
        self._plan_reducers(tied, shared_by_heads)
        self._start_optimizer(param_groups, saved)

        self.passes: Accumulation | Pipeline
        if len(dims.stages) == 1:
            self.passes = Accumulation(self.model, spec, dims.micro_batch_size, self._before_pass)
        else:
            precision = spec.precision
            hidden_dtype = (dims.param_dtype or precision.compute) if dims.zero_stage else precision.weights
            self.passes = Pipeline(
                cast(StagedModel, self.model), spec, groups, schedule, hidden_dtype, self._overlap_all_reduce
            )

    def train_step(self, batch: Batch, step: int, lr_factor: float) -> StepResult:
        targets, tokens = count_targets_and_tokens(batch, self.dp_group)
        seed_forward(self.spec, step, self.share, self.groups.stage)
        loss_scale = self.loss_scale.scale if self.loss_scale else 1.0
        averaged_over = self.dims.dp_size if self.dims.zero_stage else 1  # FSDP averages, and we want the sum
        loss = self.passes.backward(batch.to(self.device), loss_scale * averaged_over / max(targets, 1))
        for reducer in self.reducers:
            reducer.finish()

        with_gradient = [weight for weight in self.copies if weight.grad is not None]
        gradients = [local(weight.grad) for weight in with_gradient]
        copies = torch.tensor([self.copies[weight] for weight in with_gradient], dtype=torch.float32)
        squared = squared_norm(gradients, copies.to(self.home, non_blocking=True))
        totals = torch.stack([loss / self.dims.tp, squared.to(self.device, non_blocking=True)])
        totals = torch.cat([totals, self.used.take_flags().to(self.device, non_blocking=True)])
        if self.replica_group:
            dist.all_reduce(totals, group=self.replica_group)
        loss_sum, squared_total, *flags = totals.tolist()  # the step's one wait for the device
        for name in self.used.unused(flags) & self.parameters.keys():
            self.parameters[name].grad = None
        norm = math.sqrt(squared_total) / loss_scale

        if math.isfinite(norm):
            if gradients and (factor := clip_factor(norm, self.spec.clip_norm) / loss_scale) != 1:
                torch._foreach_mul_(gradients, factor)
            self._update(step, lr_factor)
        self.model.zero_grad()
        backed_off = self.loss_scale is not None and self.loss_scale.update(math.isfinite(norm))
        return StepResult(loss_sum, targets, tokens, norm, backed_off)

    @torch.no_grad()
    def score(self, batch: Batch) -> Tensor:
        self.model.eval()
        losses = self.passes.score(batch.to(self.device))
        self.spec.hardware.mark_step()  # or all of an eval's batches would make one graph
        self.model.train()
        if self.dims.zero_stage:  # gathered weights would outlive a change to their shards
            for module in (self.model, *self.model.block_modules()):
                cast(Any, module).reshard()
        return losses if self.groups.tp_rank == 0 else torch.zeros_like(losses)

    def weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.parameters.items() if weight.requires_grad}

    def state(self) -> dict[str, Any]:
        return (
            {f"model/{name}": as_saved(weight) for name, weight in self.parameters.items()}
            | {f"optimizer/{key}": value for key, value in self.optimizer_state.entries().items()}
            | (self.loss_scale.state() if self.loss_scale else {})
        )

    def _tied_across_stages(self) -> list[str]:
        stages = range(len(self.dims.stages))
        holders = Counter(weight for stage in stages for weight in stage_parameters(self.model, self.dims, stage))
        return [name for name, weight in self.model.named_parameters() if holders[weight] > 1]

    def _distribute(self) -> list[torch.nn.Module]:
        """Split and shard on the meta device, then allocate only this rank's part."""
        model, dims, stage = self.model, self.dims, self.groups.stage
        cast_parameters(model, self.spec.precision.weights)
        shared_by_heads = []
        if len(dims.stages) > 1:
            cast(StagedModel, model).keep_stage(dims.stages[stage], stage == 0, stage == len(dims.stages) - 1)
        if dims.tp > 1:
            from lmexp.parallel.native.tensor_parallel import split_layers

            shared_by_heads = split_layers(cast(StagedModel, model), self.groups.mesh["tp"])
        tune_blocks(model, self.spec)
        model.forward = self.spec.precision.autocast(self.device)(model.forward)  # type: ignore[method-assign]
        if dims.zero_stage:
            from lmexp.parallel.native.fsdp import shard_weights

            shard_weights(model, self.spec, self.groups)
        self.home = torch.device("cpu") if dims.offload else self.device
        allocate(model, self.home, self.device)
        model.train()
        return shared_by_heads

    def _plan_reducers(self, tied: list[str], shared_by_heads: list[torch.nn.Module]) -> None:
        """The sums that FSDP and tensor parallelism leave to us, and who then holds copies of what."""
        self.reducers = []
        if self.dp_group and not self.dims.zero_stage:
            self.reducers.append(GradientReducer(self.parameters.values(), self.dp_group, self.dims.reduce_dtype))
        if shared_by_heads and (tp_group := self.groups.group("tp")):
            partial = [weight for layer in shared_by_heads for weight in layer.parameters()]
            self.reducers.append(GradientReducer(partial, tp_group))
        if tied and (ends := self.groups.pipeline_ends()):
            self.reducers.append(GradientReducer([self.parameters[name] for name in tied], ends))
        stage_ranks = self.dims.dp_size * self.dims.tp
        self.copies = {
            weight: stage_ranks // shard_count(weight) * (2 if name in tied else 1)
            for name, weight in self.parameters.items()
        }

    def _start_optimizer(self, param_groups: list[Group], saved: SavedState | None) -> None:
        spec = self.spec
        if saved is None:
            fill(self.parameters, spec.initial_weight)
        else:
            restore(self.parameters, saved.under("model/"))
        self.optimizer = optimizer_for(self.parameters, param_groups, spec.optimizer)
        if self.dims.offload and isinstance(self.optimizer, Muon):
            self.optimizer.orthogonalise_on(self.device)
        if hasattr(self.optimizer, "share_work") and (group := self.groups.group("dp_replicate", "dp_shard", "tp")):
            self.optimizer.share_work(group)
            self.bytes_per_step += getattr(self.optimizer, "bytes_per_step", 0)
        self.optimizer_state = NamedOptimizerState(self.optimizer, self.parameters)
        self.loss_scale = LossScale() if spec.precision.compute == torch.float16 else None
        if saved is not None:
            self.optimizer_state.load(saved.under("optimizer/"))
            if self.loss_scale:
                self.loss_scale.load(saved)

    def _before_pass(self, last: bool) -> None:
        """Copies exchange gradients only in the last micro-batch. Shards do in each, to stay small."""
        if self.dims.zero_stage:
            model = cast(Any, self.model)
            model.set_requires_all_reduce(last)
            model.set_reshard_after_backward(last or self.dims.zero_stage == 3)
        elif last:
            self._overlap_all_reduce()

    def _overlap_all_reduce(self) -> None:
        if self.dp_group and not self.dims.zero_stage:
            self.reducers[0].overlap_next_backward()

    def _update(self, step: int, lr_factor: float) -> None:
        seed_update(self.spec, step, self.replica, self.groups.dp_shard_rank)
        set_lr_factor(self.optimizer, lr_factor)
        self.optimizer.step()
        self.spec.hardware.mark_step()
