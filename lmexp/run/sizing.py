"""Size a run from shapes alone: nothing is allocated, and no process starts."""

from typing import Any

from lmexp.optim import state_bytes
from lmexp.parallel.traffic import bytes_per_step, stage_parameters
from lmexp.run.memory import estimate_memory, fits
from lmexp.run.parts import Run
from lmexp.run.start import Start
from lmexp.run.summary import count_passes


def size(run: Run, start: Start | None) -> dict[str, Any]:
    grid, workload, model = run.grid, run.workload, run.model
    parameters = run.parameter_count
    weight_size = workload.precision.weights.itemsize
    optimizer_bytes = state_bytes(run.optimizer, model, workload.precision.weights)
    stages = range(len(grid.stages))
    memory = estimate_memory(run, grid)
    state = parameters * weight_size + optimizer_bytes
    return {
        "parameters": parameters,
        "tokens_per_step": workload.batch_size * run.seq_len,
        "steps": run.steps,
        "tokens": run.steps * workload.batch_size * run.seq_len,
        "passes": count_passes(run, start),
        "processes": grid.processes,
        "micro_batch_size": grid.micro_batch_size,
        "compile": workload.compile,
        "bytes_per_device": sum(memory.values()),
        "fits": fits(run, memory),
        "memory": memory,
        "checkpoint_bytes": state * grid.replicas + (grid.replicas > 1) * parameters * weight_size,
        "bytes_sent_per_step": max(_traffic(run, stage) for stage in stages),
    }


def _traffic(run: Run, stage: int) -> int:
    grid = run.grid
    held = sum(stage_parameters(run.model, grid, stage).values()) // grid.shard
    between = sum(method.bytes_per_step(held, grid.replicas) for method in run.sync_methods.values())
    return round(bytes_per_step(run.workload, grid, stage) + between)
