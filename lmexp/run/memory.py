"""What a device must hold, estimated from shapes, and the micro-batch that keeps it within the device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from lmexp.errors import RunError, UserError
from lmexp.optim import state_bytes
from lmexp.parallel.layout import Grid
from lmexp.parallel.traffic import stage_parameters

if TYPE_CHECKING:
    from lmexp.run.parts import Run

USABLE_SHARE = 0.85  # the rest is for the driver, the collectives, the kernels' workspaces and the estimate's error
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc", "memoryerror", "_alloc_failed")


def estimate_memory(run: Run, grid: Grid) -> dict[str, int]:
    """Bytes by their use, on the fullest device at its peak. Call it while the model is still whole."""
    per_parameter = state_bytes(run.optimizer, run.model, run.workload.precision.weights) / run.parameter_count
    stages = (_stage_memory(run, grid, stage, per_parameter) for stage in range(len(grid.stages)))
    return max(stages, key=lambda memory: sum(memory.values()))


def fits(run: Run, memory: dict[str, int]) -> bool | None:
    """None where the device's memory is not known."""
    return sum(memory.values()) <= USABLE_SHARE * run.device_memory_bytes if run.device_memory_bytes else None


def weight_bytes(run: Run, grid: Grid, stage: int) -> float:
    """Of one rank's shards, wherever they rest."""
    size = run.workload.precision.weights.itemsize
    held = stage_parameters(run.model, grid, stage).items()
    whole = sum(elements * (1 if hasattr(weight, "codes") else size) for weight, elements in held)
    return whole / (grid.shard if grid.zero_stage else 1)


def arrange_to_fit(run: Run) -> Grid:
    """Unless the user has chosen, the largest micro-batch that is estimated to fit, or else the smallest."""
    grid = run.layout.arrange(run.workload, run.processes)
    if run.workload.micro_batch_size or not run.device_memory_bytes or not run.trains:
        return grid
    for size in _smaller_micro_batches(grid):
        if fits(run, estimate_memory(run, grid)):
            break
        try:
            grid = run.layout.arrange(replace(run.workload, micro_batch_size=size), run.processes)
        except UserError:  # a DeepSpeed file names its own
            break
    return grid


@contextmanager
def out_of_memory_explained(run: Run) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        causes = [error, error.__cause__]  # a pipeline stage wraps what it catches
        if not any(sign in repr(cause).lower() for cause in causes for sign in OUT_OF_MEMORY):
            raise
        raise RunError(f"Out of memory. {memory_advice(run)} It leaves the experiment as it is.") from None


def memory_advice(run: Run) -> str:
    """The cheapest change that is left to try."""
    grid = run.grid
    if smaller := _smaller_micro_batches(grid):
        return (
            f"Lower train.micro_batch_size, which was {grid.micro_batch_size}: add train.micro_batch_size={smaller[0]}."
        )
    if run.trains and not run.workload.activation_checkpointing:
        return "A pass has only one row already: add train.activation_checkpointing=true."
    if grid.zero_stage < 3:
        return "Shard the weights: add parallel=fsdp, on several devices or with parallel.offload=true."
    if not grid.offload and run.hardware.device_type != "cpu":
        return "Add parallel.offload=true, or more devices."
    return "Shard the weights over more devices or nodes."


def _smaller_micro_batches(grid: Grid) -> list[int]:
    rows = grid.micro_batch_size * grid.micro_batches
    return [size for size in range(grid.micro_batch_size - 1, 0, -1) if rows % size == 0]


def _stage_memory(run: Run, grid: Grid, stage: int, optimizer_bytes_per_parameter: float) -> dict[str, int]:
    workload, model = run.workload, run.model
    weight_size, compute_size = (dtype.itemsize for dtype in workload.precision)
    on_cpu = workload.hardware.device_type == "cpu"
    held = stage_parameters(model, grid, stage)
    count = sum(held.values())
    trained = sum(elements for weight, elements in held.items() if weight.requires_grad)
    resting = 1.0 if on_cpu or not grid.offload else 0.0  # the share of a shard that stays on the device

    def share(from_zero_stage: int) -> float:
        return resting / grid.shard if grid.zero_stage >= from_zero_stage else 1.0

    memory = {
        "weights": weight_bytes(run, grid, stage) * (resting if grid.zero_stage else 1),
        "gradients": trained * weight_size * share(2),
        "optimizer": count * optimizer_bytes_per_parameter * share(1),
        "activations": _activations(run, grid, stage),
    }
    kept = memory["weights"] + memory["optimizer"]
    if grid.zero_stage:
        gather_size = grid.gather_dtype.itemsize if grid.gather_dtype else compute_size
        block = sum(held[weight] for weight in model.block_modules()[grid.stages[stage][0]].parameters())
        ends = count - block * len(grid.stages[stage])
        # Whole weights and gradients exist for the ends and about two blocks at a time, or for all of a stage.
        in_turn = min(count, ends + 2 * block) if len(grid.stages) == 1 else count
        memory["buffers"] = (in_turn if grid.zero_stage == 3 else count) * gather_size + in_turn * weight_size
    elif grid.data_ranks > 1:
        memory["buffers"] = memory["gradients"]  # the buckets in flight
    if run.sync_methods:  # an anchor and outer momentum, or SPARTA's momentum and groups, all in four bytes
        memory["sync"] = len(run.sync_methods) * 2 * 4 * trained * share(1)
    if on_cpu:  # a save copies the state to host memory, where it reuses what the step has freed
        passing = memory["gradients"] + memory["activations"] + memory.get("buffers", 0)
        memory["saving"] = max(0, kept - passing)
    return {name: round(value) for name, value in memory.items()}


def _activations(run: Run, grid: Grid, stage: int) -> float:
    workload = run.workload
    weights, compute = workload.precision
    per_block, head = run.model.activation_bytes(
        grid.micro_batch_size,
        run.seq_len,
        compute.itemsize,
        workload.hardware.device_type,
        mixed=weights != compute and not grid.zero_stage,
    )
    per_block /= grid.tensor  # type: ignore[assignment]
    blocks, last = len(grid.stages[stage]), stage == len(grid.stages) - 1
    in_flight = grid.micro_batches_in_flight
    if in_flight == len(grid.stages):  # 1F1B: later stages wait for fewer backward passes
        in_flight -= stage
    if not workload.activation_checkpointing:
        return in_flight * blocks * per_block + last * head
    width = getattr(run.model, "width", 0)
    inputs = grid.micro_batch_size * run.seq_len * width * weights.itemsize
    return in_flight * blocks * inputs + max(per_block, last * head)
