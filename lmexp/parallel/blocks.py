"""Recomputation and compilation, block by block."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from lmexp.models import LanguageModel
from lmexp.parallel.layout import Workload


def tune_blocks(model: LanguageModel, workload: Workload) -> None:
    """Replaces `forward` and wraps no module, so that names stay and sharding hooks run outside the graph."""
    compiled = partial(torch.compile, backend=workload.hardware.compile_backend)
    for block in model.block_modules():
        if workload.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if workload.compile:
            block.forward = compiled(block.forward, dynamic=False)
    if workload.compile:
        model.compile_loss(compiled)
