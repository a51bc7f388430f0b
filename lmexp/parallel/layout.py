"""A layout is the `parallel` node: it chooses the parallel dimensions before launch, then starts a strategy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from lmexp.contracts import SavedState, Strategy
from lmexp.errors import UserError
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.spec import TrainSpec


class Layout(ABC):
    needs_process_group = False  # even on one process
    data_parallel = "auto"  # "never" leaves spare devices idle
    live_weights = True  # whether a change to `Strategy.weights()` reaches the model
    notes: Sequence[str] = ()  # what `arrange` has to tell the user
    stages: int | list[int] = 1  # of the pipeline: their number, or the blocks of each
    tp = 1
    cp = 1
    ep = 1

    @property
    def pp(self) -> int:
        return self.stages if isinstance(self.stages, int) else len(self.stages)

    @property
    def model_ranks(self) -> int:
        """The fewest ranks that can work on a row."""
        return self.pp * math.lcm(self.cp, self.ep) * self.tp

    @property
    @abstractmethod
    def fewest_processes(self) -> int:
        """For one replica: the default on a CPU."""

    @abstractmethod
    def arrange(self, spec: TrainSpec, processes: int) -> ParallelDims:
        """Refuse what cannot work, before any process starts."""

    @abstractmethod
    def start(self, spec: TrainSpec, dims: ParallelDims, saved: SavedState | None) -> Strategy:
        """On every rank. `saved` holds this replica's `Strategy.state()`, from any layout."""

    def _dp_size(self, processes: int, replicas: int = 1, **groups: int) -> int:
        """The ranks of a replica that share gradients. Each of `groups` has to divide them."""
        within = {f"parallel.{key}": size for key, size in groups.items()}
        factors = {"sync.replicas": replicas, "parallel.stages": self.pp, "parallel.tp": self.tp} | within
        if processes % (unit := math.prod(factors.values())):
            named = " x ".join(f"{key}={size}" for key, size in factors.items() if size > 1)
            raise UserError(
                f"{named} needs a multiple of {unit} processes, and there are {processes}: "
                f"set hw.devices={unit}, or change the layout."
            )
        return processes // (replicas * self.pp * self.tp)
