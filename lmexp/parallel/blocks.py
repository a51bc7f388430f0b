"""Recomputation and compilation, block by block."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from lmexp.models import LanguageModel
from lmexp.parallel.spec import TrainSpec
from lmexp.shards import is_distributed


def tune_blocks(model: LanguageModel, spec: TrainSpec) -> None:
    """Replaces `forward` and wraps no module, so that names stay and sharding hooks run outside the graph."""
    compiled = partial(torch.compile, backend=spec.hardware.compile_backend)
    wrappers: list[Callable] = []
    if spec.activation_checkpointing:
        wrappers.append(lambda forward: partial(checkpoint, forward, use_reentrant=False))
    if spec.compile:
        wrappers.append(partial(compiled, dynamic=False))
    # torch cannot compile the recomputation of split layers, or of a block that collects its parts' values.
    if model.reports_values or any(map(is_distributed, model.parameters())):
        wrappers.reverse()
    for block, wrap in itertools.product(model.block_modules(), wrappers):
        block.forward = wrap(block.forward)
    if spec.compile:
        model.compile_loss(compiled)
