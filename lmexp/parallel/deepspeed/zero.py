"""Data parallelism on DeepSpeed's engine, under ZeRO 0 to 3."""

from collections.abc import Iterable
from typing import Any

import deepspeed
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from lmexp.contracts import SavedState
from lmexp.errors import UserError
from lmexp.parallel.blocks import BlockOrder
from lmexp.parallel.deepspeed.strategy import EngineStrategy
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.gradients.reducer import GradientReducer
from lmexp.parallel.materialise import materialise_shards
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.strategy import MicroBatch


class ZeroStrategy(EngineStrategy):
    def __init__(self, spec: TrainSpec, dims: ParallelDims, config: dict[str, Any], saved: SavedState | None) -> None:
        super().__init__(spec, dims, config, saved)
        self.reducer = None
        if dims.zero_stage == 0 and self.dp_group:  # the engine would start only after the backward pass
            self.engine.enable_backward_allreduce = False
            self.reducer = GradientReducer(self.parameters.values(), self.dp_group, self.engine.communication_data_type)
            self.averaged_over = 1  # ours sums over the ranks
        if dims.zero_stage == 3:
            units = {self.module, *self.model.block_modules()}
            _unhook(set(self.model.modules()) - units, self.zero.parameter_offload)
            if self.dp_group:
                self.model.gathers_with = self.dp_group
                BlockOrder(self.module, self.dp_group)

    def _build(self, saved: SavedState | None) -> nn.Module:
        arguments = self.model, self.parameters, self.device, self.spec.initial_weight, saved, self.groups
        if self.dims.zero_stage == 3:
            materialise_shards(*arguments, self._partition)
            self._gather_by_block()
        else:
            materialise_shards(*arguments)
        return self.module

    def _run_step(self, micro_batches: Iterable[MicroBatch]) -> None:
        for count, (batch, given) in enumerate(micro_batches, 1):
            self.engine.set_gradient_accumulation_boundary(count == self.micro_batches)
            loss = self.engine(batch.input_ids, batch, given)
            if self.reducer and count == self.micro_batches:
                self.reducer.overlap_next_backward()
                self.engine.backward(loss)
                self.reducer.finish()
            else:
                self.engine.backward(loss)
            self.engine.step()  # it updates only at the boundary

    def _partition(self, parameter: Tensor) -> None:
        """Keep only this rank's part, before the next parameter is read."""
        first = next(iter(self.parameters.values()))
        if parameter is first:
            holder = nn.ParameterList([parameter])
            deepspeed.zero.Init(holder, config_dict_or_path=self.config, dtype=parameter.dtype)
        else:
            first.convert_to_zero_parameters([parameter])  # type: ignore[attr-defined]

    def _gather_by_block(self) -> None:
        """A block's weights arrive together, and the others for the whole pass, as under FSDP.

        Left alone, ZeRO 3 gathers a layer's weight when the layer is called, and fused code reads weights
        without calling their layers.
        """
        in_blocks: set[nn.Parameter] = set()
        for block in self.model.block_modules():
            set_z3_leaf_module(block, True)
            block.register_forward_pre_hook(_track_input)
            in_blocks.update(block.parameters())
        for parameter in self.parameters.values():
            if parameter not in in_blocks:
                deepspeed.zero.register_external_parameter(self.module, parameter)


def _unhook(modules: set[nn.Module], offload: Any) -> None:
    """ZeRO 3 prefetches by the order of all modules' calls, which differs between ranks if some are conditional."""
    hooks = {key for module in modules for key in (*module._forward_pre_hooks, *module._forward_hooks)}
    for handle in (*offload.forward_hooks, *offload.backward_hooks):
        if handle.id in hooks:
            handle.remove()


def _track_input(block: nn.Module, inputs: tuple) -> tuple:
    """DeepSpeed reduces a block's gradients when its input's arrives, also behind a frozen embedding."""
    if not (inputs and inputs[0].is_floating_point()):
        raise UserError(
            f"ZeRO 3 needs the hidden states as the first positional argument of {type(block).__name__}: "
            "set parallel.zero_stage=2, or use parallel=fsdp."
        )
    hidden, *rest = inputs
    return inputs if hidden.requires_grad else (hidden.detach().requires_grad_(), *rest)
