"""Check and size a run without training or allocating it."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmexp.commands.common import add_json, add_overrides, parser, print_json, stdout_reserved
from lmexp.config import Config, compose
from lmexp.config.components import is_component, short_name
from lmexp.config.keys import flatten, is_path, start_of
from lmexp.console import abbreviate, counted, say, warn
from lmexp.contracts import Dataset
from lmexp.data.overlap import check_fit_to_train
from lmexp.errors import UserError
from lmexp.run import Run
from lmexp.run.resolving import unread_dataset
from lmexp.run.start import Start, find_start
from lmexp.run.summary import describe_dims, describe_passes
from lmexp.weights.loading import context_of

HUB_NAME = re.compile(r"[\w-]+/[\w-]+")
LAYOUTS_SHOWN = 10
USUAL_PROMPT = 256  # tokens


class UnreadRun(Run):
    """A run whose data stays closed, so that only the config says how large it is."""

    def open_data(self, config: Config) -> tuple[Config, Dataset]:
        if not config["data"].get("seq_len") or config["train"]["epochs"]:
            raise UserError(
                "This run's length depends on its data: add --download, or set train.steps and data.seq_len."
            )
        dataset = unread_dataset(config)
        text = "The data was not read, since it or its tokenizer needs a download: add --download to check it."
        if config["data"]["seq_len"] == "auto":
            reply = config["objective"].get("max_new_tokens")
            length = max(dataset.seq_len, reply + USUAL_PROMPT) if reply else dataset.seq_len
            dataset = replace(dataset, seq_len=min(length, context_of(config, dataset.tokenizer.vocab_size) or length))
            text += f" The data decides the length of a row, and this plan takes {dataset.seq_len:,} tokens."
        return config, replace(dataset, isolated=bool(config["data"].get("isolate_documents")), warnings=(text,))


def main(argv: list[str]) -> None:
    command = parser("plan", __doc__)
    command.add_argument(
        "--download",
        action="store_true",
        help="download hub data and a preset's tokenizer, which a plan otherwise does without",
    )
    command.add_argument(
        "--fit",
        action="store_true",
        help="list the layouts that fit on hw.nodes nodes of hw.devices devices, each with hw.memory_gb",
    )
    add_json(command)
    add_overrides(command)
    args = command.parse_args(argv)
    with stdout_reserved():
        config = compose(args.overrides, args.config_dirs)
        run = Run(config) if args.download else run_without_downloads(config)
        warnings = [*run.dataset.warnings, *check_fit_to_train(run.dataset)]
        for text in warnings:
            warn(text)
        report, text = list_layouts(run) if args.fit else check_and_size(run, args.download, warnings)
    if args.json:
        print_json(report)
    else:
        say(text)


def check_and_size(run: Run, download: bool, warnings: list[str]) -> tuple[dict[str, Any], str]:
    start = check(run, download)
    report = size(run, start)
    notes = [*(start.notes if start else ()), *run.notes()]
    if report["fits"] is False:
        room = run.workload.room_bytes
        notes.append(f"It is not likely to fit in a device's {room / 1e9:.3g} GB. {run.workload.advice(run.dims)}")
    for note in notes:
        warn(note)
    return report | {"warnings": warnings + notes}, describe(run, report, _passes(run, start))


def _passes(run: Run, start: Start | None) -> dict[str, float]:
    return run.passes(start.cursor, start.progress.step) if start else run.passes()


def size(run: Run, start: Start | None) -> dict[str, Any]:
    """From shapes alone: nothing is allocated, and no process starts."""
    from lmexp.run.checks import group_sizes

    dims, spec, work = run.dims, run.spec, run.workload
    trained = sum(weight.numel() for weight in run.model.parameters() if weight.requires_grad)
    saved = sum(map(math.prod, run.blueprint.saved_shapes.values())) * spec.precision.weights.itemsize
    state = saved + work.optimizer_bytes + (spec.ema_decay is not None) * 4 * trained
    length = work.cut_length(dims) or run.seq_len
    return {
        "parameters": run.blueprint.parameter_count,
        "trainable_parameters": trained,
        **group_sizes(run.model, run.config["train"]),
        "flops_per_token": run.flops_per_token,
        "seq_len": run.seq_len,
        "tokens_per_step": spec.global_batch_size * length,
        "steps": run.steps,
        "tokens": run.batch_sizes.rows_through(run.steps) * (run.objective.samples or 1) * length,
        "passes": max(_passes(run, start).values(), default=None),
        "processes": dims.processes,
        "micro_batch_size": dims.micro_batch_size,
        "activation_checkpointing": dims.recomputation,
        "compile": spec.compile,
        "bytes_per_device": work.peak_bytes(dims),
        "fits": work.fits(dims),
        "memory": work.memory(dims),
        "sampling": _sampling(run),
        "checkpoint_bytes": state * dims.replicas + (dims.replicas > 1) * saved,
        "bytes_sent_per_step": work.bytes_sent(dims),
    }


def _sampling(run: Run) -> dict[str, int] | None:
    """The KV cache of the replies that a rank samples at once, if each fills its row."""
    from lmexp.models.batching import rows_at_once

    dims, length = run.dims, run.seq_len
    if not (run.objective.samples and (budget := run.workload.generation(dims))):
        return None
    prompt = max(length - getattr(run.objective, "max_new_tokens", 0), 1)
    rows = rows_at_once(budget, run.hardware.device_type, True, prompt, length)
    rows = min(rows, dims.micro_batches * dims.micro_batch_size)
    return {"rows": rows, "cache_bytes": round(rows * length * budget.cache_bytes)}


def list_layouts(run: Run) -> tuple[dict[str, Any], str]:
    from rich.filesize import decimal

    from lmexp.plan.fitting import TOO_LARGE, fitting_layouts

    found, reasons = fitting_layouts(run.workload, run.arrange, run.flops_per_token)
    kind = f"{run.hardware.device_type} device"
    devices = f"{counted(run.processes, kind)} of {(run.device_bytes or 0) / 1e9:.3g} GB"
    devices += (
        f", for steps of {run.global_batch_size} x {run.seq_len:,} tokens with {short_name(run.config['optimizer'])}"
    )
    if not found:
        advice = "Use more devices, shorter rows, an adapter, or parallel=fsdp parallel.offload=true."
        others = [reason for reason, _ in reasons.most_common() if reason != TOO_LARGE][:1]
        raise UserError(
            f"No layout is estimated to fit on {devices}. {advice * (TOO_LARGE in reasons)}"
            + "".join(f"\nSome are ruled out by this: {reason}" for reason in others)
        )
    lines = [f"{counted(len(found), 'layout')} estimated to fit on {devices}. The quickest, by shapes alone:"]
    lines.append(f"{'time':>5} {'memory':>9} {'sent':>9}  overrides")
    for overrides, memory, sent, time in found[:LAYOUTS_SHOWN]:
        lines.append(f"{time:5.2f} {decimal(memory):>9} {decimal(sent):>9}  {' '.join(overrides)}")
    return {"layouts": [fit._asdict() for fit in found]}, "\n".join(lines)


def run_without_downloads(config: Config) -> Run:
    """A preset or a BPE states its size, which is all that a plan needs of a tokenizer that is not at hand."""
    config["eval"] = {name: node for name, node in config["eval"].items() if not _reads_the_hub(node)}
    preset = config["model"].get("default_tokenizer") or {}
    paths = [value for key, value in flatten(config["data"], "data.").items() if is_path(key)]
    on_hub = any(map(_is_on_hub, paths))
    bpe_size = on_hub and config["tokenizer"]["_target_"] == "lmexp.data.Bpe" and config["tokenizer"].get("size")
    size = preset.get("size") if config["tokenizer"] == {"_target_": "auto"} else bpe_size
    if size and (on_hub or config["init_from"] or not _is_downloaded(preset["name"])):
        config["model"]["vocab_size"] = config["model"]["vocab_size"] or size
        config["tokenizer"] = {"_target_": "lmexp.data.Bytes"}
    elif not on_hub:
        return Run(config)
    return UnreadRun(config)


def check(run: Run, download: bool) -> Start | None:
    """All that a launch would, but for the inputs that are on a hub."""
    run.check()
    source = start_of(run.config)
    if download or (source and not _is_on_hub(source) and not isinstance(run, UnreadRun)):
        return find_start(run, None)
    return None


def _reads_the_hub(node: Config) -> bool:
    """A built-in eval with no path takes its default data from the hub."""
    path = node.get("path", "") if is_component(node) else ""
    return _is_on_hub(path) or (path is None and node["_target_"].startswith("lmexp."))


def _is_on_hub(path: object) -> bool:
    return bool(HUB_NAME.fullmatch(str(path))) and not Path(str(path)).exists()


def _is_downloaded(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(name, "tokenizer.json"), str)


def describe(run: Run, report: dict[str, Any], passes: dict[str, float]) -> str:
    from rich.filesize import decimal

    optimizer = run.config["optimizer"]
    rate = f", learning rate {optimizer['lr']:g}" if isinstance(optimizer.get("lr"), int | float) else ""
    lines = {
        "parameters": f"{report['parameters']:,}",
        "FLOPs per token": abbreviate(report["flops_per_token"]),
        "tokens per step": f"{report['tokens_per_step']:,}",
        "length": f"{counted(report['steps'], 'step')}, {abbreviate(report['tokens'])} tokens{describe_passes(passes)}",
        "optimizer": short_name(optimizer) + rate,
        "layout": f"{describe_dims(run.dims, run.hardware.device_type)}; {run.config['precision']}"
        + "; compiled" * report["compile"],
        "micro-batch": counted(report["micro_batch_size"], "row"),
        "memory per device": decimal(report["bytes_per_device"]),
        **{f"  {name}": decimal(value) for name, value in report["memory"].items() if value},
        **_sampling_line(report["sampling"]),
        "checkpoint": decimal(report["checkpoint_bytes"]),
        "sent per step": f"{decimal(report['bytes_sent_per_step'])} by each rank",
    }
    first, *others = lines.items()
    return "\n".join(f"{name:<18} {text}" for name, text in (first, *_group_lines(report), *others))


def _sampling_line(sampling: dict[str, int] | None) -> dict[str, str]:
    from rich.filesize import decimal

    if not sampling:
        return {}
    return {"KV cache": f"{decimal(sampling['cache_bytes'])} between steps, for {counted(sampling['rows'], 'row')}"}


def _group_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    *groups, rest = report["param_groups"]
    frozen = report["parameters"] - report["trainable_parameters"]
    lines = []
    for group in groups:
        settings = "".join(
            f", {key} {group[key]:g}" for key in ("lr_scale", "weight_decay") if group.get(key) is not None
        )
        settings += ", by AdamW" * bool(group.get("optimizer"))
        lines.append(("  group", f"{group['parameters']:,} in {group['match']}{settings}"))
    if groups or frozen:
        lines.append(("  other, trained" if groups else "  trained", f"{rest['parameters']:,}"))
    if frozen:
        patterns = "; ".join(f"{each['parameters']:,} in {each['match']}" for each in report["frozen"])
        lines.append(("  frozen", f"{frozen:,}" + f" ({patterns})" * bool(patterns)))
    return lines
