"""A layout is the `parallel` node: it chooses the parallel dimensions before launch, then starts a strategy."""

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

    @property
    def pp(self) -> int:
        return self.stages if isinstance(self.stages, int) else len(self.stages)

    @property
    def model_ranks(self) -> int:
        """The ranks that work on the same rows."""
        return self.pp * self.tp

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

    def _dp_size(self, processes: int, replicas: int = 1, replicate: int = 1) -> int:
        """The data-parallel ranks of a replica: all that the model does not need."""
        if processes % (unit := replicas * self.model_ranks * replicate):
            factors = {"sync.replicas": replicas, "parallel.stages": self.pp, "parallel.tp": self.tp}
            factors["parallel.replicate"] = replicate
            named = " x ".join(f"{key}={size}" for key, size in factors.items() if size > 1)
            raise UserError(
                f"{named} needs a multiple of {unit} processes, and there are {processes}: "
                f"set hw.devices={unit}, or change the layout."
            )
        return processes // unit * replicate
