"""The strategy behind every native layout."""

from typing import Any, cast

import torch
from torch import Tensor

from lmexp.contracts import Batch, SavedState
from lmexp.models import StagedModel
from lmexp.parallel.block_order import BlockOrder
from lmexp.parallel.blocks import tune_blocks
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.gradients.reducer import GradientReducer
from lmexp.parallel.gradients.unused import GatheredGradients
from lmexp.parallel.materialise import materialise_shards, move_buffers
from lmexp.parallel.optimizer_state import NamedOptimizerState
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.strategy import BaseStrategy
from lmexp.shards import shard_count


class NativeStrategy(BaseStrategy):
    """Modules that use DTensor are imported only when needed, which saves a one-process run a second."""

    def __init__(self, spec: TrainSpec, dims: ParallelDims, schedule: str, saved: SavedState | None) -> None:
        super().__init__(spec, dims)
        model, groups = cast(StagedModel, self.model), self.groups
        self.averaged_over = dims.dp_size if dims.zero_stage else 1  # by FSDP
        shared_by_heads = []
        if dims.tp > 1:
            from lmexp.parallel.native.tensor_parallel import split_layers

            shared_by_heads = split_layers(model, groups.mesh["tp"])
        tune_blocks(model, spec)
        if dims.zero_stage:
            from lmexp.parallel.native.fsdp import shard_weights

            shard_weights(model, spec, groups)
        home = torch.device("cpu") if dims.offload else self.device
        materialise_shards(self._stage_parameters(), home, spec.initial_weight, saved)
        move_buffers(model, self.device)
        self.parameters = self._stage_parameters()

        if dims.zero_stage:
            GatheredGradients(model, self.canonical_names, self.used)
        else:
            self.used.watch(self.parameters)
        if dims.zero_stage and self.dp_group:
            BlockOrder(model, self.dp_group)
        self.reducers = self._make_reducers(shared_by_heads)
        copies = {
            name: dims.dp_size * dims.tp // shard_count(weight) * (2 if name in self.tied else 1)
            for name, weight in self.parameters.items()
        }
        self._start_optimizer(self.parameters, copies)
        self._restore(NamedOptimizerState(self.optimizer, self.parameters), saved)

        self.pipeline = None
        if len(dims.stages) > 1:
            from lmexp.parallel.native.pipeline import Pipeline

            self.pipeline = Pipeline(model, groups, schedule, spec.seq_len, self.hidden_dtype, self._overlap_all_reduce)
            self.pp_group = self.pipeline.group

    def score(self, batch: Batch) -> Tensor:
        losses = super().score(batch)
        if self.dims.zero_stage:  # gathered weights would outlive a change to their shards
            for module in (self.model, *self.model.block_modules()):
                cast(Any, module).reshard()
        return losses

    def _run_step(self, batch: Batch) -> None:
        if self.pipeline:
            self.pipeline.run(batch)
            self.spec.hardware.mark_step()
        else:
            micro_batches = batch.split(self.micro_batch_size)
            for each in micro_batches:
                self._before_micro_batch(last=each is micro_batches[-1])
                self.model(each.input_ids, each.positions, each.targets).backward()
                self.spec.hardware.mark_step()
        for reducer in self.reducers:
            reducer.finish()
        self._update()

    def _make_reducers(self, shared_by_heads: list[torch.nn.Module]) -> list[GradientReducer]:
        """For the all-reduces that FSDP and tensor parallelism leave to us. DDP's comes first."""
        reducers = []
        if self.dp_group and not self.dims.zero_stage:
            reducers.append(GradientReducer(self.parameters.values(), self.dp_group, self.dims.reduce_dtype))
        if shared_by_heads and (tp_group := self.groups.group("tp")):
            weights = [weight for layer in shared_by_heads for weight in layer.parameters()]
            reducers.append(GradientReducer(weights, tp_group))
        if self.tied and (ends := self.groups.pipeline_ends()):
            reducers.append(GradientReducer([self.parameters[name] for name in self.tied], ends))
        return reducers

    def _before_micro_batch(self, last: bool) -> None:
        """Copies all-reduce their gradients only in the last micro-batch. Shards reduce in each, to stay small."""
        if self.dims.zero_stage:
            model = cast(Any, self.model)
            model.set_requires_all_reduce(last)
            model.set_reshard_after_backward(last or self.dims.zero_stage == 3)
        elif last:
            self._overlap_all_reduce()

    def _overlap_all_reduce(self) -> None:
        if self.dp_group and not self.dims.zero_stage:
            self.reducers[0].overlap_next_backward()
