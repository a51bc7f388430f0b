"""A layout is the `parallel` node: it arranges a workload on a grid of ranks, then starts a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lmexp.contracts import SavedState, Strategy
from lmexp.errors import UserError
from lmexp.hardware import Hardware
from lmexp.models import LanguageModel, StagedModel


class Precision(NamedTuple):
    weights: torch.dtype
    compute: torch.dtype

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.compute, enabled=self.compute != self.weights)


PRECISIONS = {
    "fp32": Precision(torch.float32, torch.float32),
    "bf16_mixed": Precision(torch.float32, torch.bfloat16),
    "bf16": Precision(torch.bfloat16, torch.bfloat16),
    "fp16_mixed": Precision(torch.float32, torch.float16),
}


@dataclass(frozen=True)
class Workload:
    """What a layout is asked to train."""

    model: LanguageModel  # whole, with its parameters on the meta device; starting a strategy uses it up
    initial_weight: Callable[[str], Tensor]  # by canonical name
    optimizer: partial[torch.optim.Optimizer]  # takes parameter groups
    decay_norms_and_biases: bool
    precision: Precision
    hardware: Hardware
    seed: int
    replicas: int
    batch_size: int  # rows per step over all ranks and replicas
    micro_batch_size: int | None
    seq_len: int
    isolated: bool  # whether training batches carry positions
    clip_norm: float | None
    compile: bool
    activation_checkpointing: bool


@dataclass(frozen=True)
class Grid:
    """The ranks along each axis, outermost first, and what each of them holds."""

    replicas: int
    stages: tuple[range, ...]  # the blocks of each pipeline stage
    replicate: int
    shard: int
    tensor: int
    micro_batch_size: int
    micro_batches: int  # per rank and step
    # What is cut along `shard`, as ZeRO counts it: 1 the optimizer, 2 also gradients, 3 also weights.
    zero_stage: int = 0
    offload: bool = False  # shards rest in host memory
    micro_batches_in_flight: int = 1  # whose activations the first stage holds at once
    gather_dtype: torch.dtype | None = None  # of weights on the wire; None is the compute dtype
    reduce_dtype: torch.dtype | None = None  # of gradients on the wire; None is the weights' dtype

    @property
    def data_ranks(self) -> int:
        """The ranks that read different rows and share gradients."""
        return self.replicate * self.shard

    @property
    def processes(self) -> int:
        return self.replicas * len(self.stages) * self.data_ranks * self.tensor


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
    def arrange(self, workload: Workload, processes: int) -> Grid:
        """Refuse what cannot work, before any process starts."""

    @abstractmethod
    def start(self, workload: Workload, grid: Grid, saved: SavedState | None) -> Strategy:
        """On every rank. `saved` holds this replica's `Strategy.state()`, from any layout."""


def split_blocks(model: LanguageModel, stages: int | list[int]) -> tuple[range, ...]:
    """The blocks of each stage, from a count of stages or a list of their sizes."""
    total = len(model.block_modules())
    if isinstance(stages, int):
        sizes = [total // stages + (stage < total % stages) for stage in range(stages)]
    else:
        sizes = stages
    if len(sizes) > 1 and not isinstance(model, StagedModel):
        raise UserError("This model cannot be cut into pipeline stages: use parallel=ddp, fsdp or deepspeed.")
    if sum(sizes) != total or 0 in sizes:
        raise UserError(
            f"parallel.stages={stages} does not fit the model's {total} blocks: "
            f"give at most {total} stages, or a list of sizes that adds up to {total}."
        )
    return tuple(range(sum(sizes[:stage]), sum(sizes[: stage + 1])) for stage in range(len(sizes)))


def split_batch(workload: Workload, data_ranks: int, stages: int = 1) -> tuple[int, int]:
    """The size and number of a rank's micro-batches. By default, the fewest that keep every stage busy."""
    readers = data_ranks * workload.replicas
    rows, left_over = divmod(workload.batch_size, readers)
    if left_over:
        raise UserError(
            f"train.batch_size={workload.batch_size} does not divide among {readers} data-parallel ranks: "
            f"use a multiple of {readers}, such as train.batch_size={(rows + 1) * readers}."
        )
    sizes = [size for size in range(1, rows + 1) if rows % size == 0]
    size = workload.micro_batch_size or max((size for size in sizes if rows // size >= stages), default=1)
    if size not in sizes:
        raise UserError(
            f"train.micro_batch_size={size} does not divide the {rows} rows that a rank takes from "
            f"train.batch_size={workload.batch_size}: use one of {sizes}."
        )
    return size, rows // size
