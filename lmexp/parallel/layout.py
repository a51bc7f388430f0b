"""A layout is the `parallel` node: it chooses the parallel dimensions before launch, then starts a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from lmexp.contracts import SavedState, Strategy
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.spec import TrainSpec


class Layout(ABC):
    needs_process_group = False  # even on one process
    data_parallel = "auto"  # "never" leaves spare devices idle
    live_weights = True  # whether a change to `Strategy.weights()` reaches the model
    notes: Sequence[str] = ()  # what `arrange` has to tell the user

    @property
    @abstractmethod
    def model_ranks(self) -> int:
        """The ranks that work on the same rows."""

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
