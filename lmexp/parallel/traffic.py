"""What a stage holds and sends, computed from shapes. Collectives are counted as rings."""

from collections.abc import Mapping

from torch import nn

from lmexp.models import LanguageModel, StagedModel
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.spec import TrainSpec


def stage_parameters(model: LanguageModel, dims: ParallelDims, stage: int) -> dict[nn.Parameter, int]:
    """The parameters of a stage of the whole model, with the elements of each that one tensor rank holds."""
    blocks = [model.block_modules()[index] for index in dims.stages[stage]]
    pieces: list[nn.Module | None] = [model]
    if isinstance(model, StagedModel):
        first, last = stage == 0, stage == len(dims.stages) - 1
        pieces = [model.embedding if first else None, *blocks, model.head if last else None]
    split = {parameter for block in blocks for parameter in block.parameters() if parameter.ndim == 2}
    return {
        parameter: parameter.numel() // (dims.tp if parameter in split else 1)
        for piece in pieces
        if piece is not None
        for parameter in piece.parameters()
    }


def bytes_per_step(spec: TrainSpec, dims: ParallelDims, stage: int = 0) -> int:
    """Sent by one rank of `stage` inside its replica. Call it while the model is still whole."""
    model, precision = spec.model, spec.precision
    held = stage_parameters(model, dims, stage)
    trained = {parameter: count for parameter, count in held.items() if parameter.requires_grad}
    gradient_size = (dims.reduce_dtype or precision.weights).itemsize
    gradient_bytes = sum(trained.values()) * gradient_size
    weight_bytes = sum(held.values()) * (dims.param_dtype or precision.compute).itemsize
    pipelined = len(dims.stages) > 1

    rounds = 1 if pipelined or dims.zero_stage < 2 else dims.micro_batches
    gathers = 2 * rounds if dims.zero_stage == 3 and not pipelined else 1
    sent = _ring(dims.dp_shard) * (rounds * gradient_bytes + gathers * weight_bytes)
    sent += 2 * _ring(dims.dp_replicate) * gradient_bytes / dims.dp_shard

    if isinstance(model, StagedModel):
        hidden_elements = dims.micro_batches * dims.micro_batch_size * spec.seq_len * model.width
        neighbours = (stage > 0) + (stage < len(dims.stages) - 1)
        sent += neighbours * hidden_elements * precision.weights.itemsize
        if neighbours == 1:
            other_end = stage_parameters(model, dims, len(dims.stages) - 1 - stage)
            sent += sum(trained.get(parameter, 0) for parameter in other_end) * gradient_size / dims.dp_shard
        if dims.tp > 1:
            sums = _sums_per_block(model.tensor_parallel_plan(dims.tp)) * len(dims.stages[stage])
            sent += 2 * _ring(dims.tp) * sums * hidden_elements * precision.compute.itemsize
    return round(sent)


def _sums_per_block(plan: Mapping[str, str]) -> int:
    """A row layer sums its output. A module's column layers are taken to share an input, and sum its gradient."""
    modules = {name.rpartition(".")[0] for name, style in plan.items() if style == "column"}
    return len(modules) + sum(style == "row" for style in plan.values())


def _ring(ranks: int) -> float:
    """The share of a tensor that a rank sends in an all-gather or a reduce-scatter."""
    return (ranks - 1) / ranks
