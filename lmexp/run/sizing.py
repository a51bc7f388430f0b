"""Size a run from shapes alone: nothing is allocated, and no process starts."""

from typing import Any

from lmexp.optim import state_bytes
from lmexp.parallel.traffic import bytes_per_step, stage_parameters
from lmexp.run.memory import estimate_memory, fits
from lmexp.run.parts import Run
from lmexp.run.start import Start
from lmexp.run.summary import count_passes


def size(run: Run, start: Start | None) -> dict[str, Any]:
    dims, spec, model = run.dims, run.spec, run.model
    parameters = run.parameter_count
    weight_size = spec.precision.weights.itemsize
    optimizer_bytes = state_bytes(run.optimizer, model, spec.precision.weights)
    stages = range(len(dims.stages))
    memory = estimate_memory(run, dims)
    state = parameters * weight_size + optimizer_bytes
    return {
        "parameters": parameters,
        "tokens_per_step": spec.global_batch_size * run.seq_len,
        "steps": run.steps,
        "tokens": run.steps * spec.global_batch_size * run.seq_len,
        "passes": count_passes(run, start),
        "processes": dims.processes,
        "micro_batch_size": dims.micro_batch_size,
        "compile": spec.compile,
        "bytes_per_device": sum(memory.values()),
        "fits": fits(run, memory),
        "memory": memory,
        "checkpoint_bytes": state * dims.replicas + (dims.replicas > 1) * parameters * weight_size,
        "bytes_sent_per_step": max(_traffic(run, stage) for stage in stages),
    }


def _traffic(run: Run, stage: int) -> int:
    dims = run.dims
    held = sum(stage_parameters(run.model, dims, stage).values()) // dims.dp_shard
    between = sum(method.bytes_per_step(held, dims.replicas) for method in run.sync_methods.values())
    return round(bytes_per_step(run.spec, dims, stage) + between)
