"""What the layouts do block by block: recompute, compile, and check that all ranks call the same ones.

The first two are mixed into the block's class, so names stay, and sharding hooks run outside the graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lmexp.errors import UserError
from lmexp.models import Head, LanguageModel, mix_in
from lmexp.parallel.recompute import Recomputed, SelectivelyRecomputed, call_selectively
from lmexp.parallel.spec import Recomputation, TrainSpec
from lmexp.parallel.train_module import TrainModule
from lmexp.shards import is_distributed

GRAPHS_PER_BLOCK = 8
END = -1  # of a pass, in place of a block's index


class Compiled(nn.Module):
    _compiled_call: Callable

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self._compiled_call(super().forward, *inputs, **named)


def tune_blocks(model: LanguageModel, spec: TrainSpec, recomputation: Recomputation) -> None:
    compiled, is_selective = partial(torch.compile, backend=spec.hardware.compile_backend), recomputation == "selective"
    mixins: list[Any] = [Recomputed] * (recomputation is True) + [Compiled] * spec.compile  # the innermost first
    if is_selective and not spec.compile:
        mixins = [SelectivelyRecomputed]
    # torch cannot compile the recomputation of split layers, or of a block that collects its parts' values.
    if model.reports_values or any(map(is_distributed, model.parameters())):
        mixins.reverse()
    for block in dict.fromkeys(model.block_modules()):  # a model may list one twice
        for mixin in mixins:
            mix_in(mixin, block)
    for layer in model.modules() if spec.compile else ():
        if isinstance(layer, Compiled):
            # Blocks that differ, if only in what they carry, each have graphs of their own.
            limit = GRAPHS_PER_BLOCK * len(model.block_modules())
            call = compiled(call_selectively if is_selective else _call, dynamic=False)
            call = torch._dynamo.config.patch(recompile_limit=limit)(call)
            # The compiler then saves as little as it can without repeating a matrix product or attention.
            layer._compiled_call = torch._functorch.config.patch(aggressive_recomputation=is_selective)(call)
        elif isinstance(layer, Head):  # for a model whose own `forward` takes the loss
            layer.compile_backend = spec.hardware.compile_backend


def _call(forward: Callable, /, *inputs: Any, **named: Any) -> Any:
    return forward(*inputs, **named)


class BlockOrder:
    """A rank that skipped a block would hang the others, or be sent the shards of another block.

    The ranks compare their first pass call by call, in training and in evaluation. Later passes must repeat it.
    """

    def __init__(self, module: TrainModule, group: dist.ProcessGroup) -> None:
        self.module, self.group = module, group
        self.agreed: dict[bool, list[int]] = {True: [], False: []}  # by whether the model is training
        self.calls: int | None = None  # None outside a forward pass, as when blocks are recomputed
        model: Any = module.model
        one_pass = model.transformer if model.regroups_documents else module  # the ranks agree how often that runs
        one_pass.register_forward_pre_hook(self._begin)
        for index, block in enumerate(model.block_modules()):
            block.register_forward_pre_hook(partial(self._check, index), prepend=True)
        one_pass.register_forward_hook(self._end, prepend=True)

    def _begin(self, module: nn.Module, inputs: Any) -> None:
        self.calls = 0

    def _end(self, *hook_arguments: Any) -> None:
        self._check(END)
        self.calls = None

    def _check(self, index: int, *hook_arguments: Any) -> None:
        if self.calls is None:
            return
        agreed = self.agreed[self.module.training]
        if self.calls == len(agreed):
            extremes = torch.tensor([index, -index])
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
            if extremes.sum() == 0:
                agreed.append(index)
        if agreed[self.calls :][:1] != [index]:
            raise UserError(
                "The model calls different blocks for different rows, and ranks that shard the weights must gather "
                "each block together: call every block and let it return its input, or use parallel=ddp."
            )
        self.calls += 1
