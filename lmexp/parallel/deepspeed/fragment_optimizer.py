"""The run's optimizer, over this rank's fragment of each parameter.

ZeRO would give it one flat tensor for a group, in which no parameter could miss an update or count its own steps.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.contracts import SavedState
from lmexp.errors import UserError
from lmexp.optim.groups import Factory, Group, optimizer_for
from lmexp.parallel.deepspeed.partitions import Partitions
from lmexp.parallel.optimizer_state import GROUP, NamedOptimizerState


class FragmentOptimizer:
    def __init__(self, partitions: Partitions, param_groups: list[Group], factory: Factory) -> None:
        self.partitions, flat = partitions, partitions.flat
        # Its constructor may go by shapes, so it sees whole ones. They take no memory, and have no values.
        self.views = {
            name: nn.Parameter(flat.new_full((), math.nan).expand(partitions.shapes[name]))
            for name, parameter in partitions.parameters.items()
            if parameter.requires_grad
        }
        self.optimizer = optimizer_for(self.views, param_groups, factory)
        for name, view in self.views.items():
            self._cut_initial_state(name, self.optimizer.state.get(view, {}))
            view.data = partitions.fragments[name].of(flat)
        self.state = NamedOptimizerState(self.optimizer, self.views)

    def step(self, unused: set[str]) -> None:
        gradient: Any = self.partitions.flat.grad
        for name, view in self.views.items():
            view.grad = None if name in unused else self.partitions.fragments[name].of(gradient)
        self.optimizer.step()
        for view in self.views.values():
            view.grad = None

    def entries(self) -> dict[str, Any]:
        """As if the optimizer had been given the plain parameters. A collective."""
        entries = self.state.entries()
        for key, value in entries.items():
            name = key.partition("/")[0]
            if self._is_per_element(name, key, value):
                entries[key] = self.partitions.by_rows(name, value)
        return entries

    def load(self, saved: SavedState) -> None:
        shapes = self.partitions.shapes
        # Found from the other parameters, since a scalar's moments have the shape of its step count.
        per_element = {
            key.partition("/")[2]
            for key, shape in saved.shapes.items()
            if shape and shape == shapes.get(key.partition("/")[0])
        }

        def read(own: SavedState, view: Tensor) -> dict[str, Any]:
            fragment = self.partitions.fragments[self.state.names[view]]

            def part(key: str) -> Tensor:
                return fragment.cut_from(own.read(key)).to(view.dtype) if fragment.elements else view.new_empty(0)

            return {key: part(key) if key in per_element else own.read(key) for key in own.shapes}

        self.state.load(saved, read)

    def _is_per_element(self, name: str, key: str, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape == self.views[name].shape and f"/{GROUP}" not in key

    def _cut_initial_state(self, name: str, state: dict[str, Any]) -> None:
        """What a constructor makes, as Adagrad's does."""
        for key, value in state.items():
            if key != "step" and isinstance(value, Tensor) and value.shape == self.partitions.shapes[name]:
                if torch.isnan(value).any():
                    raise UserError(
                        "The optimizer's constructor reads the weights, which ZeRO has cut up: "
                        "read them in its first step, or use parallel.zero_stage=0 or parallel=fsdp."
                    )
                state[key] = self.partitions.fragments[name].cut_from(value)
