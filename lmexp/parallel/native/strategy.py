"""The strategy behind every native layout."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from lmexp.contracts import Batch, SavedState
from lmexp.models import StagedModel
from lmexp.models.cache import Cache
from lmexp.models.experts import active_shares
from lmexp.parallel.blocks import BlockOrder, tune_blocks
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.gradients.reducer import GradientReducer
from lmexp.parallel.gradients.unused import GatheredGradients
from lmexp.parallel.materialise import materialise_shards, move_buffers
from lmexp.parallel.optimizer_state import NamedOptimizerState
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.strategy import BaseStrategy, MicroBatch
from lmexp.parallel.traffic import split_vocabulary_layers
from lmexp.shards import local, shard_count


class NativeStrategy(BaseStrategy):
    """Modules that use DTensor are imported only when needed, which saves a one-process run a second."""

    def __init__(self, spec: TrainSpec, dims: ParallelDims, schedule: str, saved: SavedState | None) -> None:
        vocabulary = split_vocabulary_layers(spec.model, dims)  # of the whole model
        super().__init__(spec, dims)
        model, groups = cast(StagedModel, self.model), self.groups
        self.averaged_over = dims.dp_size if dims.zero_stage else 1  # by FSDP
        # Ranks whose rows left out different weights would send a bucket at different places among the all-to-alls.
        self.overlaps = dims.cp * dims.ep == 1 or model.computes_as_configured
        initial_weight = spec.initial_weight
        if spec.adapted and dims.packs_base:
            initial_weight = spec.adapted.pack(model, initial_weight)
        summed_over_tp = self._split(model, vocabulary)
        tune_blocks(model, spec, dims.recomputation)
        self.units: list[Any] = []
        self.stays_gathered = False
        if dims.zero_stage:
            from lmexp.parallel.native.fsdp import shard_weights, sharded_units

            shard_weights(self.module, spec, groups)
            self.units = sharded_units(self.module)
        home = torch.device("cpu") if dims.offload else self.device
        materialise_shards(self.model, self._stage_parameters(), home, initial_weight, saved, groups)
        move_buffers(self.module, self.device)
        self.parameters = self._stage_parameters()

        if dims.zero_stage:
            GatheredGradients(model, self.units, self.canonical_names, self.used)
        else:
            self.used.watch(self.parameters)
        if dims.zero_stage and self.dp_group:
            BlockOrder(self.module, self.dp_group)
        divided = active_shares(model) if dims.ep > 1 else {}
        self.experts = [weight for weight in self.parameters.values() if weight in divided]
        self.ddp = [] if dims.zero_stage else self._data_parallel_reducers()
        self.reducers = self.ddp + self._other_reducers(summed_over_tp)
        copies = {
            name: dims.dp_size * dims.tp // shard_count(weight) * (2 if name in self.tied else 1)
            for name, weight in self.parameters.items()
        }
        given = self._start_optimizer(self.parameters, copies)
        self._restore(NamedOptimizerState(self.optimizer, given), saved)

        self.pipeline = None
        if len(dims.stages) > 1:
            from lmexp.parallel.native.pipeline import Pipeline

            self.pipeline = Pipeline(self.module, groups, schedule, spec.seq_len, self._overlap_all_reduce)
            self.pp_group = self.pipeline.group

    def _split(self, model: StagedModel, vocabulary: list[nn.Module]) -> list[str]:
        """By tensor, expert and context parallelism. Names the weights whose gradients are partial under the first."""
        dims, groups, summed_over_tp = self.dims, self.groups, []
        if dims.tp > 1:
            from lmexp.parallel.native.tensor_parallel import split_layers
            from lmexp.parallel.native.vocabulary import split_vocabulary

            split_vocabulary(model, vocabulary, groups.mesh["tp"])
            summed_over_tp = split_layers(model, groups.mesh["tp"], dims.whole_parts, dims.sequence_parallel)
        if dims.ep > 1:
            from lmexp.parallel.native.expert_parallel import split_experts

            split_experts(model, groups.expert_mesh["ep"])
        if dims.cp > 1:
            from lmexp.parallel.native.context_parallel import SlicedRows

            self.module.slicing = partial(SlicedRows, groups.mesh_along("cp"))
        return summed_over_tp

    def evaluate(self, batch: Batch, read: Callable[[Any], Tensor], cache: Cache | None = None) -> Tensor | None:
        outputs = super().evaluate(batch, read, cache)
        if not self.stays_gathered:
            self._reshard()
        return outputs

    @contextmanager
    def _with_weights_ready(self) -> Iterator[None]:
        self.stays_gathered = bool(self.spec.generation and self.spec.generation.holds_whole_weights)
        blocks = self.units[1:] if self.stays_gathered and self.dims.regathers_blocks else []
        for unit in blocks:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            with super()._with_weights_ready():
                yield
        finally:
            self.stays_gathered = False
            self._reshard()
            for unit in blocks:
                unit.set_reshard_after_forward(True, recurse=False)

    def _reshard(self) -> None:
        for unit in self.units:  # gathered weights would outlive a change to their shards
            unit.reshard()

    def _run_step(self, micro_batches: Iterable[MicroBatch]) -> None:
        if self.pipeline:
            self.pipeline.run(list(micro_batches))  # all first, since the objective's inputs may need the stages too
            self.spec.hardware.mark_step()
        else:
            for count, (batch, given) in enumerate(micro_batches, 1):
                self._before_micro_batch(last=count == self.micro_batches)
                self.module(batch.input_ids, batch, given).backward()
                self.spec.hardware.mark_step()
        for reducer in self.reducers:
            reducer.finish()
        if self.units and (gradients := [local(weight.grad) for weight in self.experts if weight.grad is not None]):
            torch._foreach_div_(gradients, self.dims.ep)  # FSDP has averaged them over that many times fewer ranks
        self._update()

    def _data_parallel_reducers(self) -> list[GradientReducer]:
        """An expert's gradient is already that of its group's tokens, and is summed only with its copies'."""
        experts = set(self.experts)
        others = [weight for weight in self.parameters.values() if weight not in experts]
        expert_copies = self.groups.group("expert_replicate") if self.dims.ep > 1 else None
        pairs = (others, self.dp_group), (self.experts, expert_copies)
        return [GradientReducer(weights, group, self.dims.reduce_dtype) for weights, group in pairs if group]

    def _other_reducers(self, summed_over_tp: list[str]) -> list[GradientReducer]:
        """For the all-reduces that FSDP, tensor parallelism and pipelines leave to us."""
        reducers, scalars = [], [weight for weight in self.parameters.values() if not weight.ndim]
        if self.dp_group and self.dims.zero_stage and scalars:
            reducers.append(GradientReducer(scalars, self.dp_group, averages=True))  # which FSDP leaves out
        if summed_over_tp and (tp_group := self.groups.group("tp")):
            reducers.append(GradientReducer(map(self.model.get_parameter, summed_over_tp), tp_group))
        if self.tied and (ends := self.groups.pipeline_ends()):
            reducers.append(GradientReducer([self.parameters[name] for name in self.tied], ends))
        return reducers

    def _before_micro_batch(self, last: bool) -> None:
        """Copies all-reduce their gradients only in the last micro-batch. Shards reduce in each, to stay small."""
        if self.dims.zero_stage:
            self.units[0].set_requires_all_reduce(last)
            self.units[0].set_reshard_after_backward(last or self.dims.zero_stage == 3)
        elif last:
            self._overlap_all_reduce()

    def _overlap_all_reduce(self) -> None:
        for reducer in self.ddp if self.overlaps else ():
            reducer.overlap_next_backward()
