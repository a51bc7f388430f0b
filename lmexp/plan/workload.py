"""A run's work set against its devices: whether it fits, the micro-batch with which it does, and what it sends."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from lmexp.errors import RunError, UserError
from lmexp.hardware.cpu import LARGE_MODEL_PARAMETERS, Cpu
from lmexp.models import LanguageModel
from lmexp.models.batching import Budget, budget_of
from lmexp.optim import state_bytes
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.layout import Layout
from lmexp.parallel.spec import Recomputation, TrainSpec
from lmexp.parallel.traffic import bytes_per_step, packed_bytes, shard_counts, stage_parameters
from lmexp.plan.memory import stage_memory, weight_bytes

USABLE_SHARE = 0.85  # the rest is for the driver, the collectives, the kernels' workspaces and the estimate's error
HOST_SHARE = 0.4  # a heap fragments to twice its contents, and a host has other work
SMALL_PASS_TOKENS = 512
FREED_BETWEEN_STEPS = ("gradients", "activations", "buffers", "saving")
RECOMPUTATIONS: tuple[Recomputation, ...] = (False, "selective", True)
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc", "memoryerror", "_alloc_failed")


@dataclass
class Workload:
    """Whatever counts bytes must be asked while the model is still whole."""

    spec: TrainSpec
    processes: int
    device_bytes: float | None
    trains: bool
    usual_len: int | None  # where only the rows of a few outliers are longer
    teacher: LanguageModel | None
    sync_methods: list[Any]

    def with_spec(self, **changes: Any) -> Self:
        other = copy.copy(self)  # which keeps `optimizer_bytes`
        other.spec = replace(self.spec, **changes)
        return other

    @cached_property
    def optimizer_bytes(self) -> int:
        return state_bytes(self.spec.optimizer, self.spec.model, self.spec.precision.weights)

    @property
    def shares_the_host(self) -> bool:
        return self.spec.hardware.device_type == "cpu" and not self.spec.hardware.memory_gb

    @property
    def room_bytes(self) -> float:
        """Of one rank, or 0 if that is not known. The ranks of a node share its memory, where they have no devices."""
        ranks = self.processes / self.spec.hardware.nodes if self.shares_the_host else 1
        return (self.device_bytes or 0) / ranks

    def memory(self, dims: ParallelDims) -> dict[str, int]:
        """Bytes by their use, on the fullest device at its peak."""
        stages = (
            stage_memory(self.spec, dims, stage, self.optimizer_bytes, self.teacher, len(self.sync_methods))
            for stage in range(len(dims.stages))
        )
        return max(stages, key=lambda memory: sum(memory.values()))

    def peak_bytes(self, dims: ParallelDims) -> int:
        return sum(self.memory(dims).values())

    def fits(self, dims: ParallelDims, share: float = USABLE_SHARE) -> bool | None:
        """None where the device's memory is not known."""
        return self.peak_bytes(dims) <= share * self.room_bytes if self.room_bytes else None

    def arrange(self, layout: Layout) -> ParallelDims:
        """Unless the user has chosen: the largest micro-batch that is estimated to fit, and if even the smallest does
        not, the least recomputation that makes it.
        """
        dims = layout.arrange(self.spec, self.processes)
        if not self.device_bytes or not self.trains:
            return dims
        for size in [] if self.spec.micro_batch_size else _smaller_micro_batches(dims):
            if self.fits(dims, HOST_SHARE if self.shares_the_host else USABLE_SHARE):
                break
            try:
                dims = layout.arrange(replace(self.spec, micro_batch_size=size), self.processes)
            except UserError:  # a DeepSpeed file names its own
                break
        if self.spec.activation_checkpointing is None and dims.micro_batch_size == 1 and not self.shares_the_host:
            choices = [replace(dims, recomputation=each) for each in RECOMPUTATIONS]
            return next(filter(self.fits, choices), choices[-1])
        return dims

    def generation(self, dims: ParallelDims) -> Budget | None:
        """What is left between two steps. By the estimate, so that a resume makes the batches that the run would."""
        if not self.room_bytes:
            return None
        spec, stages = self.spec, range(len(dims.stages))
        if self.trains:
            resting = sum(size for use, size in self.memory(dims).items() if use not in FREED_BETWEEN_STEPS)
        else:
            resting = max(round(weight_bytes(spec, dims, stage)) for stage in stages)
        spare = (HOST_SHARE if self.shares_the_host else USABLE_SHARE) * self.room_bytes - resting
        (weights, compute), packed = spec.precision, packed_bytes(spec, dims)

        def copy_bytes(stage: int) -> int:
            """Gathered, or else cast. A packed weight is never cast."""
            held = stage_parameters(spec.model, dims, stage)
            floats = sum(count for weight, count in held.items() if weight not in packed) * compute.itemsize
            return floats + bool(dims.zero_stage) * sum(packed.get(weight, 0) for weight in held)

        whole = max(map(copy_bytes, stages))
        holds_whole = not dims.regathers_blocks or whole < spare / 2
        copied = whole if holds_whole else 3 * whole / len(spec.model.block_modules())  # the ends, and two blocks
        spare -= copied if dims.zero_stage or weights != compute else 0

        def matrix_bytes(stage: int) -> int:
            """Of an adapter's base, decoded or merged. 16-bit floats are used as they are."""
            held = stage_parameters(spec.model, dims, stage).items()
            sizes = {weight: count * compute.itemsize for weight, count in held if not weight.requires_grad}
            return sum(
                size for weight, size in sizes.items() if compute.itemsize > 2 or packed.get(weight, size) < size
            )

        matrices = max(map(matrix_bytes, stages)) if spec.adapted else 0
        holds_matrices = matrices < spare / 2
        spare -= matrices * holds_matrices
        budget = budget_of(spec.model, spare, compute.itemsize, dims.tp * len(stages), holds_whole)
        return budget._replace(holds_matrices=holds_matrices)

    def check_fits(self, dims: ParallelDims) -> None:
        """Refuse at once a run that could only end by exhausting the machine."""
        needed = max(weight_bytes(self.spec, dims, stage) for stage in range(len(dims.stages)))  # which is no estimate
        in_host_memory = self.spec.hardware.device_type == "cpu" or dims.offload
        available = Cpu().memory_bytes() if in_host_memory else self.device_bytes
        if available and needed > available:
            raise UserError(
                f"The model has {self._parameter_count():,} parameters, and a rank's share of the weights alone takes "
                f"{needed / 1e9:,.1f} GB of the {available / 1e9:,.1f} GB that there are. Check the model's sizes, or "
                "shard it over more devices with parallel=fsdp. `lmexp plan` sizes it without training."
            )
        # A device that runs out of memory raises an error, but a host ends some process without a word.
        if self.shares_the_host and not self.fits(dims, share=1):
            raise UserError(
                f"A step with rows of {self.spec.seq_len:,} tokens needs about {self.peak_bytes(dims) / 1e9:,.1f} GB, "
                f"and a rank has {self.room_bytes / 1e9:,.1f} GB. {self.advice(dims)}"
                + (f" Or drop the few longest examples, with data.seq_len={self.usual_len}." if self.usual_len else "")
                + " To try all the same, give a rank's memory as hw.memory_gb."
            )

    def advice(self, dims: ParallelDims, estimates: bool = True) -> str:
        """The cheapest way to save memory that is left to try. A model that has begun to train allows no estimates."""
        if smaller := _smaller_micro_batches(dims):
            was, rows = dims.micro_batch_size, dims.micro_batches * dims.micro_batch_size
            tried = (replace(dims, micro_batch_size=size, micro_batches=rows // size) for size in smaller)
            size = next((each.micro_batch_size for each in tried if not estimates or self.fits(each) is not False), 1)
            return f"Lower train.micro_batch_size, which was {was}: add train.micro_batch_size={size}."
        if self.trains and dims.recomputation is not True:
            return "A pass has only one row already: add train.activation_checkpointing=true."
        if estimates and self.trains and max(memory := self.memory(dims), key=memory.__getitem__) == "activations":
            return "One row's activations take the most: shorten the rows, or split them with parallel.cp."
        if dims.zero_stage < 3:
            return "Shard the weights: add parallel=fsdp, on several devices or with parallel.offload=true."
        if not dims.offload and self.spec.hardware.device_type != "cpu":
            return "Add parallel.offload=true, or more devices."
        return "Shard the weights over more devices or nodes."

    def cut_length(self, dims: ParallelDims) -> int | None:
        """Of a micro-batch that has no outlier. A pipeline's all have one shape, and slices must be equal."""
        usual = self.usual_len
        return usual if usual and len(dims.stages) == 1 and usual % (2 * dims.cp * dims.tp) == 0 else None

    def bytes_if_speed_comes_first(self, dims: ParallelDims) -> float | None:
        """Of a node's ranks, for a large model on a CPU. None if shards or small passes show that memory is short."""
        is_split = dims.zero_stage or len(dims.stages) * dims.tp * dims.cp * dims.ep > 1
        if not (self.trains and self.shares_the_host) or self._parameter_count() < LARGE_MODEL_PARAMETERS:
            return None
        if is_split or dims.micro_batch_size * self.spec.seq_len < SMALL_PASS_TOKENS:
            return None
        return self.peak_bytes(dims) * self.processes / self.spec.hardware.nodes

    def bytes_sent(self, dims: ParallelDims) -> int:
        """In a step, by the rank that sends the most."""

        def sent(stage: int) -> float:
            shards, held = shard_counts(self.spec.model, dims, stage), stage_parameters(self.spec.model, dims, stage)
            own = round(sum(count / shards(weight) for weight, count in held.items()))
            between_replicas = sum(method.bytes_per_step(own, dims.replicas) for method in self.sync_methods)
            return bytes_per_step(self.spec, dims, stage) + between_replicas

        return round(max(map(sent, range(len(dims.stages)))))

    def _parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.spec.model.parameters())


@contextmanager
def out_of_memory_explained(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        causes = [error, error.__cause__]  # a pipeline stage wraps what it catches
        if not any(sign in repr(cause).lower() for cause in causes for sign in OUT_OF_MEMORY):
            raise
        raise RunError(f"Out of memory. {advice()} It leaves the experiment as it is.") from None


def _smaller_micro_batches(dims: ParallelDims) -> list[int]:
    rows = dims.micro_batch_size * dims.micro_batches
    return [size for size in range(dims.micro_batch_size - 1, 0, -1) if rows % size == 0]
