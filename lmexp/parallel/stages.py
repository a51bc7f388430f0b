"""Evaluation through a pipeline. The training engines freeze their shapes, and evaluation rows have any length."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lmexp.contracts import Batch


def score_through_stages(
    stage: Callable[..., Tensor], batch: Batch, ranks: Sequence[int], width: int, dtype: torch.dtype
) -> Tensor:
    """Each row's loss on the last of the global `ranks`, zeros on the others. `stage` is called like a model."""
    index = ranks.index(dist.get_rank())
    inputs = batch.input_ids
    if index > 0:
        inputs = torch.empty(*inputs.shape, width, dtype=dtype, device=inputs.device)
        dist.recv(inputs, ranks[index - 1])
    outputs = stage(inputs, batch.positions, batch.targets, per_row=True)
    if index == len(ranks) - 1:
        return outputs
    dist.send(outputs.to(dtype).contiguous(), ranks[index + 1])
    return torch.zeros(len(inputs), device=inputs.device)
