"""What a device must hold, estimated from shapes, and the micro-batch that keeps it within the device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from lmexp.errors import RunError, UserError
from lmexp.models import StagedModel
from lmexp.optim import state_bytes
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.traffic import stage_parameters
from lmexp.shards import is_quantized

if TYPE_CHECKING:
    from lmexp.run.parts import Run

USABLE_SHARE = 0.85  # the rest is for the driver, the collectives, the kernels' workspaces and the estimate's error
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc", "memoryerror", "_alloc_failed")


def estimate_memory(run: Run, dims: ParallelDims) -> dict[str, int]:
    """Bytes by their use, on the fullest device at its peak. Call it while the model is still whole."""
    per_parameter = state_bytes(run.optimizer, run.model, run.spec.precision.weights) / run.parameter_count
    stages = (_stage_memory(run, dims, stage, per_parameter) for stage in range(len(dims.stages)))
    return max(stages, key=lambda memory: sum(memory.values()))


def fits(run: Run, memory: dict[str, int]) -> bool | None:
    """None where the device's memory is not known."""
    return sum(memory.values()) <= USABLE_SHARE * run.device_memory_bytes if run.device_memory_bytes else None


def weight_bytes(run: Run, dims: ParallelDims, stage: int) -> float:
    """Of one rank's shards, wherever they rest."""
    size = run.spec.precision.weights.itemsize
    held = stage_parameters(run.model, dims, stage).items()
    whole = sum(elements * (1 if is_quantized(weight) else size) for weight, elements in held)
    return whole / (dims.dp_shard if dims.zero_stage else 1)


def arrange_to_fit(run: Run) -> ParallelDims:
    """Unless the user has chosen, the largest micro-batch that is estimated to fit, or else the smallest."""
    dims = run.layout.arrange(run.spec, run.processes)
    if run.spec.micro_batch_size or not run.device_memory_bytes or not run.trains:
        return dims
    for size in _smaller_micro_batches(dims):
        if fits(run, estimate_memory(run, dims)):
            break
        try:
            dims = run.layout.arrange(replace(run.spec, micro_batch_size=size), run.processes)
        except UserError:  # a DeepSpeed file names its own
            break
    return dims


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
    dims = run.dims
    if smaller := _smaller_micro_batches(dims):
        return (
            f"Lower train.micro_batch_size, which was {dims.micro_batch_size}: add train.micro_batch_size={smaller[0]}."
        )
    if run.trains and not run.spec.activation_checkpointing:
        return "A pass has only one row already: add train.activation_checkpointing=true."
    if dims.zero_stage < 3:
        return "Shard the weights: add parallel=fsdp, on several devices or with parallel.offload=true."
    if not dims.offload and run.hardware.device_type != "cpu":
        return "Add parallel.offload=true, or more devices."
    return "Shard the weights over more devices or nodes."


def _smaller_micro_batches(dims: ParallelDims) -> list[int]:
    rows = dims.micro_batch_size * dims.micro_batches
    return [size for size in range(dims.micro_batch_size - 1, 0, -1) if rows % size == 0]


def _stage_memory(run: Run, dims: ParallelDims, stage: int, optimizer_bytes_per_parameter: float) -> dict[str, int]:
    spec, model = run.spec, run.model
    weight_size, compute_size = (dtype.itemsize for dtype in spec.precision)
    on_cpu = spec.hardware.device_type == "cpu"
    held = stage_parameters(model, dims, stage)
    count = sum(held.values())
    trained = sum(elements for weight, elements in held.items() if weight.requires_grad)
    resting = 1.0 if on_cpu or not dims.offload else 0.0  # the share of a shard that stays on the device

    def share(from_zero_stage: int) -> float:
        return resting / dims.dp_shard if dims.zero_stage >= from_zero_stage else 1.0

    memory = {
        "weights": weight_bytes(run, dims, stage) * (resting if dims.zero_stage else 1),
        "gradients": trained * weight_size * share(2),
        "optimizer": count * optimizer_bytes_per_parameter * share(1),
        "activations": _activations(run, dims, stage),
    }
    kept = memory["weights"] + memory["optimizer"]
    if dims.zero_stage:
        gather_size = dims.param_dtype.itemsize if dims.param_dtype else compute_size
        block = sum(held[weight] for weight in model.block_modules()[dims.stages[stage][0]].parameters())
        ends = count - block * len(dims.stages[stage])
        # Whole weights and gradients exist for the ends and about two blocks at a time, or for all of a stage.
        in_turn = min(count, ends + 2 * block) if len(dims.stages) == 1 else count
        memory["buffers"] = (in_turn if dims.zero_stage == 3 else count) * gather_size + in_turn * weight_size
    elif dims.dp_size > 1:
        memory["buffers"] = memory["gradients"]  # the buckets in flight
    if run.sync_methods:  # an anchor and outer momentum, or SPARTA's momentum and groups, all in four bytes
        memory["sync"] = len(run.sync_methods) * 2 * 4 * trained * share(1)
    if on_cpu:  # a save copies the state to host memory, where it reuses what the step has freed
        passing = memory["gradients"] + memory["activations"] + memory.get("buffers", 0)
        memory["saving"] = max(0, kept - passing)
    return {name: round(value) for name, value in memory.items()}


def _activations(run: Run, dims: ParallelDims, stage: int) -> float:
    spec = run.spec
    weights, compute = spec.precision
    per_block, head = run.model.activation_bytes(
        dims.micro_batch_size,
        run.seq_len,
        compute.itemsize,
        spec.hardware.device_type,
        mixed=weights != compute and not dims.zero_stage,
    )
    per_block /= dims.tp  # type: ignore[assignment]
    blocks, last = len(dims.stages[stage]), stage == len(dims.stages) - 1
    in_flight = dims.micro_batches_in_flight
    if in_flight == len(dims.stages):  # 1F1B: later stages wait for fewer backward passes
        in_flight -= stage
    if not spec.activation_checkpointing:
        return in_flight * blocks * per_block + last * head
    width = run.model.width if isinstance(run.model, StagedModel) else 0
    inputs = dims.micro_batch_size * run.seq_len * width * weights.itemsize
    return in_flight * blocks * inputs + max(per_block, last * head)
