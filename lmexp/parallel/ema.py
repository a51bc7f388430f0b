"""`train.ema_decay`: an exponential moving average of the shards that this rank's optimizer updates."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from lmexp.contracts import SavedState
from lmexp.parallel.optimizer_state import NamedOptimizerState
from lmexp.shards import empty_like, local, local_values


class WeightAverage:
    """In fp32, since 16 bits would round a small step away. It is sharded and saved as the optimizer's state is."""

    def __init__(
        self, decay: float, weights: Mapping[str, Tensor], layout: NamedOptimizerState, publish: Callable[[], None]
    ) -> None:
        """`publish` has the model take up a change to `weights`."""
        self.decay, self.layout, self.publish = decay, layout, publish
        self.weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self.averages = {name: empty_like(weight, torch.float32) for name, weight in self.weights.items()}
        for name, average in self.averages.items():
            local(average).copy_(local_values(weights[name]))

    def update(self) -> None:
        for name, average in self.averages.items():
            local(average).lerp_(local_values(self.weights[name]), 1 - self.decay)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, the model computes with the average. Afterwards its weights are what they were, bit for bit."""
        own = {name: local(weight).to("cpu", copy=True) for name, weight in self.weights.items()}
        try:
            self._put(self.averages)
            yield
        finally:
            self._put(own)

    def state(self) -> dict[str, Tensor]:
        return {f"ema/{name}": self.layout.as_saved(name, average) for name, average in self.averages.items()}

    def load(self, saved: SavedState) -> None:
        """A fork may have had no average of a weight, which then starts where the weight is."""
        stored = saved.under("ema/")
        for name, average in self.averages.items():
            if name in stored.shapes:
                local(average).copy_(local(self.layout.read_part(stored, name, average)))

    def _put(self, values: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            local(weight).copy_(local(values[name]))
        self.publish()
