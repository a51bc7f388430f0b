"""A second model that never trains, cut and sharded like the one that does."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from lmexp.contracts import Batch
from lmexp.models import Decoder, LanguageModel, StagedModel
from lmexp.models.logits import Logits
from lmexp.objectives import Objective
from lmexp.parallel.boundary import boundaries
from lmexp.parallel.dims import ParallelDims, split_blocks
from lmexp.parallel.groups import ProcessGroups
from lmexp.parallel.materialise import cast_parameters, materialise_shards, move_buffers
from lmexp.parallel.spec import TeacherSpec, TrainSpec
from lmexp.parallel.stages import forward_through_stages
from lmexp.parallel.train_module import TrainModule

HEAD = "head.output.weight"


def is_sharded(dims: ParallelDims) -> bool:
    """Wherever the student's frozen weights would be. It is by FSDP, also beside DeepSpeed."""
    return dims.dp_shard > 1 and (dims.zero_stage == 3 or not dims.keeps_frozen_whole)


def has_plain_head(model: LanguageModel) -> bool:
    return isinstance(model, Decoder) and not model.has_own_forward and cast(Any, model.head).is_matrix


class FrozenModel:
    """It is held in the compute dtype. The last stage keeps its head whole, to apply beside the student's."""

    def __init__(
        self, teacher: TeacherSpec, spec: TrainSpec, groups: ProcessGroups, pp_group: Callable[[], Any]
    ) -> None:
        self.groups, self.pp_group, self.dtype = groups, pp_group, spec.precision.compute
        self.model = model = cast(StagedModel, teacher.model.requires_grad_(False).eval())
        dims, names = groups.dims, model.canonical_names()
        self.is_last, self.head = groups.stage == len(dims.stages) - 1, None
        if has_plain_head(model):
            cast(Any, model.head).output = nn.Identity()
            self.head = teacher.weight(names[HEAD]).to(groups.device, self.dtype) if self.is_last else None
        cast_parameters(model, self.dtype)
        stages = split_blocks(model, len(dims.stages))
        if len(stages) > 1:
            model.keep_stage(stages[groups.stage], groups.stage == 0, self.is_last)
        ends = boundaries(model, teacher.findings.carried, stages, self.dtype)
        self.module = TrainModule(model, Objective(), nullcontext(), *ends[groups.stage : groups.stage + 2]).eval()
        self.module.tensor_rank, self.module.tensor_ranks = groups.tp_rank, dims.tp
        if dims.tp > 1:
            from lmexp.parallel.native.tensor_parallel import split_layers

            split_layers(model, groups.mesh["tp"], teacher.findings.whole_parts)
        if is_sharded(dims):
            from lmexp.parallel.native.fsdp import shard_weights

            shard_weights(self.module, spec, groups, frozen=True)
        home = torch.device("cpu") if dims.offload and is_sharded(dims) else groups.device
        materialise_shards(
            model, {names[name]: each for name, each in model.named_parameters()}, home, teacher.weight, None, groups
        )
        move_buffers(self.module, groups.device)

    @torch.no_grad()
    def last_hidden(self, batch: Batch) -> Tensor:
        """What `project` takes: for a model whose head is not known, the logits. It is empty on earlier stages."""
        batch = batch.to(self.groups.device)
        if batch.positions is None and self.model.needs_positions:
            positions = torch.arange(batch.input_ids.size(1), device=self.groups.device)
            batch = replace(batch, positions=positions.expand_as(batch.input_ids))
        stages = self.groups, self.pp_group()
        outputs = forward_through_stages(self.module, batch, *stages, read=lambda logits: logits.head(logits.features))
        return torch.empty(0) if outputs is None else outputs

    @torch.no_grad()
    def read(self, batch: Batch, read: Callable[[Logits], Tensor]) -> Tensor | None:
        """What `read` makes of its logits, on the last stage."""
        hidden = self.last_hidden(batch)
        return read(Logits(hidden, self.project, batch.targets, self.model.vocab_size)) if self.is_last else None

    def project(self, hidden: Tensor) -> Tensor:
        return hidden if self.head is None else hidden @ self.head.T
