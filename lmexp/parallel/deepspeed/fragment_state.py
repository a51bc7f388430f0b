"""The state of the run's optimizer, over this rank's fragment of each parameter.

ZeRO would give it one flat tensor for a group, in which no parameter could miss an update or count its own steps.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lmexp.contracts import SavedState
from lmexp.errors import UserError
from lmexp.parallel.deepspeed.partitions import Partitions
from lmexp.parallel.optimizer_state import GROUP, NamedOptimizerState


class FragmentState(NamedOptimizerState):
    def __init__(self, optimizer: torch.optim.Optimizer, views: Mapping[str, Tensor], partitions: Partitions) -> None:
        """Points `views`, which the optimizer was built with, at the fragments."""
        super().__init__(optimizer, views)
        self.views, self.partitions = views, partitions
        for name, view in views.items():
            self._cut_initial_state(name, optimizer.state.get(view, {}))
            view.data = partitions.fragments[name].of(partitions.flat)

    def entries(self) -> dict[str, Any]:
        """As if the optimizer had been given the plain parameters. A collective."""
        entries = super().entries()
        for key, value in entries.items():
            name = key.partition("/")[0]
            if self._is_per_element(name, key, value):
                entries[key] = self.partitions.by_rows(name, value)
        return entries

    def load(self, saved: SavedState) -> None:
        shapes = self.partitions.shapes
        # Found from the other parameters, since a scalar's moments have the shape of its step count.
        self.per_element = {
            key.partition("/")[2]
            for key, shape in saved.shapes.items()
            if shape and shape == shapes.get(key.partition("/")[0])
        }
        super().load(saved)

    def as_saved(self, name: str, part: Tensor) -> Tensor:
        return self.partitions.by_rows(name, part)

    def read_part(self, saved: SavedState, name: str, like: Tensor) -> Tensor:
        return self.partitions.fragments[name].cut_from(saved.read(name)) if like.numel() else like

    def _read(self, saved: SavedState, parameter: Tensor) -> dict[str, Any]:
        fragment = self.partitions.fragments[self.names[parameter]]

        def part(key: str) -> Tensor:
            if not fragment.elements:
                return parameter.new_empty(0)
            return fragment.cut_from(saved.read(key)).to(parameter.dtype)

        return {key: part(key) if key in self.per_element else saved.read(key) for key in saved.shapes}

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
