"""What torch's and DeepSpeed's pipelines share: weights that are tied across stages, and evaluation."""

from collections import Counter
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from lmexp.contracts import Batch
from lmexp.models import LanguageModel, StagedModel
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.groups import ProcessGroups
from lmexp.parallel.traffic import stage_parameters


def tied_across_stages(model: LanguageModel, dims: ParallelDims) -> list[str]:
    holders = Counter(weight for stage in range(len(dims.stages)) for weight in stage_parameters(model, dims, stage))
    return [name for name, weight in model.named_parameters() if holders[weight] > 1]


def score_through_stages(
    model: LanguageModel, batch: Batch, groups: ProcessGroups, dtype: torch.dtype, group: dist.ProcessGroup | None
) -> Tensor:
    """Each row's loss on the last stage, and zeros on the others. Hidden states travel as `dtype` in `group`.

    The engines cannot do this: they freeze their shapes, and evaluation rows have any length.
    """
    ranks, stage, inputs = groups.ranks_along("pp"), groups.stage, batch.input_ids
    if stage > 0:
        inputs = torch.empty(*inputs.shape, cast(StagedModel, model).width, dtype=dtype, device=inputs.device)
        dist.recv(inputs, ranks[stage - 1], group)
    outputs = model(inputs, batch.positions, batch.targets, per_row=True)
    if stage == len(ranks) - 1:
        return outputs
    dist.send(outputs, ranks[stage + 1], group)
    return torch.zeros(len(inputs), device=inputs.device)
