"""The few lines that a run prints about itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lmexp.config.components import short_name
from lmexp.config.keys import start_of
from lmexp.console import abbreviate, counted
from lmexp.run.parts import Run
from lmexp.run.start import Start
from lmexp.store import RunFolder
from lmexp.store.kept import original_of

if TYPE_CHECKING:
    from lmexp.parallel.dims import ParallelDims


def describe(run: Run, folder: RunFolder, start: Start) -> str:
    config, dataset, step = run.config, run.dataset, start.progress.step
    batch_size = ", then ".join(map(str, [*run.spec.ramp_batch_sizes, run.spec.global_batch_size]))
    size = f"{abbreviate(dataset.tokens_per_epoch)} tokens" if dataset.tokens_per_epoch else "no fixed size"
    passes = describe_passes(run.passes(start.cursor, step)).removesuffix(" over the data")
    length = f"{counted(run.steps, 'step')} of {batch_size} x {dataset.usual_len or run.seq_len} tokens{passes}"
    rate = f" at a rate of {lr:g}" if isinstance(lr := config["optimizer"].get("lr"), int | float) else ""
    if isinstance(inner := config["optimizer"].get("adamw"), dict) and isinstance(inner.get("lr"), int | float):
        rate += f" (AdamW {inner['lr']:g})"
    methods = [short_name(config["optimizer"]) + rate, config["precision"], *run.sync_methods]
    nodes = (config["quantize"], not run.objective.is_cross_entropy and config["objective"], config["adapter"])
    methods += [short_name(node) for node in nodes if node]
    parameters, layers = abbreviate(run.blueprint.parameter_count), counted(len(run.model.block_modules()), "layer")
    lines = {
        "run": f"{folder.path}" + (f", continuing after step {step}" if step else ""),
        "model": f"{parameters} parameters, {layers}, vocabulary {run.model.vocab_size:,}",
        **({"from": original_of(source)} if (source := start_of(config)) else {}),
        "data": f"{short_name(config['data'])}, {size}, {counted(len(dataset.validation), 'validation row')}",
        "train": f"{length}; {', '.join(methods)}",
        "layout": describe_dims(run.dims, run.hardware.name()) + "; compiled" * run.spec.compile,
    }
    return "\n".join(f"{name:<7} {text}" for name, text in lines.items())


def describe_passes(passes: dict[str, float]) -> str:
    """Of a mix, those over the source that repeats most."""
    if not passes:
        return ""
    name = max(passes, key=passes.__getitem__)
    number = f"{passes[name]:.3g}"
    return f", {number} pass{'es' * (number != '1')} over {name}"


def describe_dims(dims: ParallelDims, device: str) -> str:
    axes = {
        "replicas": dims.replicas,
        "stages": len(dims.stages),
        "copies": dims.dp_replicate,
        "shards": dims.dp_shard,
        "tensor ranks": dims.tp,
    }
    split = " x ".join(f"{size} {name}" for name, size in axes.items() if size > 1)
    within = {f"rows in {dims.cp} slices": dims.cp > 1, f"experts on {dims.ep} ranks": dims.ep > 1}
    within["sequence parallel"] = dims.sequence_parallel
    split = ", ".join([split, *(text for text, applies in within.items() if applies)])
    processes = f"{dims.processes} processes ({split})" if split else "1 process"
    recomputed = {False: "", "selective": "; selective recomputation", True: "; full recomputation"}[dims.recomputation]
    return f"{processes} on {device}; {dims.micro_batches} x {dims.micro_batch_size} rows per rank and step{recomputed}"
