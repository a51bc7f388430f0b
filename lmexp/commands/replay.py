"""Repeat one step of a run from the checkpoint before it, and show what happened. The run is left untouched."""

import math
import shlex
from pathlib import Path
from typing import Any

from lmexp.commands.common import RUN, add_json, add_overrides, parser, print_json, stdout_reserved
from lmexp.compare.settings import show
from lmexp.console import counted, say, warn
from lmexp.errors import UserError
from lmexp.launch import jobs
from lmexp.launch.inheriting import inherited_config, inherited_tokenizer
from lmexp.launch.session import is_leader
from lmexp.store import Checkpoint, RunFolder
from lmexp.store.checkpoint import list_checkpoints
from lmexp.store.folder import RunResult
from lmexp.weights.own_code import runnable_config

ROWS_SHOWN, PARAMETERS_SHOWN, CHARACTERS_SHOWN = 5, 8, 300
WATCHED = {
    "weight_norm/": "weight norm",
    "activation_rms/": "activation RMS",
    "max_attention_logit/": "attention logit",
}
SAME_LOSS = 1e-3  # relative


def main(argv: list[str]) -> None:
    command = parser("replay", __doc__)
    command.add_argument("run", metavar="RUN", help=RUN)
    command.add_argument("--step", type=int, required=True, help="the step to repeat, counting from 1")
    add_json(command)
    add_overrides(command)
    args = command.parse_args(argv)
    folder, step = RunFolder(Path(args.run).expanduser()), args.step
    _check_step(folder, step)
    checkpoint = _checkpoint_before(folder, step)
    dirs = args.config_dirs
    config = inherited_config(runnable_config(folder, dirs, step), args.overrides, dirs, run_dir=None)
    start = checkpoint.step if checkpoint else folder.provenance["step"]
    with stdout_reserved(args.json):
        if is_leader():
            origin = f"the checkpoint of step {start:,}" if start else "the starting weights"
            say(f"Training {counted(step - start, 'step')} again, from {origin}.")
        report = jobs.replay(config, folder, checkpoint, step, inherited_tokenizer(folder, args.overrides))
    if not is_leader():
        return
    logged = next((each for each in folder.metrics() if each["step"] == step), {}).get("train/loss")
    report["rows"].sort(key=lambda row: (_descending(row["loss"]), row["row"]))
    report = {"step": step, "logged_loss": logged, **report, "command": _skipping_command(folder, checkpoint, step)}
    if logged is not None and not math.isclose(logged, report["loss"], rel_tol=SAME_LOSS, abs_tol=1e-6):
        warn(
            f"The run logged a loss of {logged:.6g} here, so this is not quite the step that it took. Rounding and "
            "dropout follow the layout and the device: replay it as it was trained."
        )
    if args.json:
        print_json(report)
    else:
        say(describe(report))


def _check_step(folder: RunFolder, step: int) -> None:
    run, first = RunResult.read(folder), folder.provenance["step"] + 1
    unlogged = 0 if run.status in ("finished", "stopped", "diverged") else folder.config["train"]["log_every"]
    if not first <= step <= run.step + unlogged:
        parent = (folder.provenance["parent"] or {}).get("path")
        advice = f" Earlier ones are those of {parent}." if parent and 0 < step < first else ""
        raise UserError(f"{folder.path} has trained steps {first:,} to {run.step:,}, and --step is {step}.{advice}")


def _checkpoint_before(folder: RunFolder, step: int) -> Checkpoint | None:
    earlier = [each for each in list_checkpoints(folder.checkpoints_path) if each.step < step]
    return next((each for each in reversed(earlier) if not each.verify()), None)


def _skipping_command(folder: RunFolder, checkpoint: Checkpoint | None, step: int) -> str:
    """Without a checkpoint to fork, the run has to start again."""
    skip = f"train.skip_steps={show(sorted({*folder.config['train']['skip_steps'], step}))}"
    path = str(folder.path)
    how = ["fork", path, "--step", str(checkpoint.step)] if checkpoint else ["reproduce", path]
    return shlex.join(["lmexp", *how, skip])


def _descending(value: float) -> float:
    return -math.inf if math.isnan(value) else -value


def describe(report: dict[str, Any]) -> str:
    rows, logged = report["rows"], report["logged_loss"]
    norms = sorted(report["grad_norms"].items(), key=lambda pair: _descending(pair[1]))
    lines = [
        f"\nStep {report['step']:,}: loss {report['loss']:.6g}"
        + ("" if logged is None else f" (logged: {logged:.6g})")
        + f", gradient norm {report['grad_norm']:.4g}.",
        f"\nOf {counted(len(rows), 'row')}, those with the highest cross-entropy:",
    ]
    for row in rows[:ROWS_SHOWN]:
        text = show(row["text"][:CHARACTERS_SHOWN]) + "..." * (len(row["text"]) > CHARACTERS_SHOWN)
        lines.append(f"{row['loss']:>10.4g}  row {row['row']:<4} {text}")
    lines += ["\nThe largest gradient norms:", *(f"{norm:>10.4g}  {name}" for name, norm in norms[:PARAMETERS_SHOWN])]
    lines.append("")
    for prefix, title in WATCHED.items():
        found = {key.removeprefix(prefix): value for key, value in report["metrics"].items() if key.startswith(prefix)}
        if found:
            name = min(found, key=lambda each: _descending(found[each]))
            lines.append(f"The largest {title}: {found[name]:.4g}, in {name}")
    module = report["first_non_finite"]
    lines.append(
        f"The first module whose output is not finite: {module}" if module else "Every module's output is finite."
    )
    if not math.isfinite(report["grad_norm"]):
        lines.append(
            "The gradient is not finite, so the run took no update here. If the next steps fail too, the weights "
            "were already spoilt, and skipping will not help: replay an earlier step, or lower optimizer.lr."
        )
    return "\n".join([*lines, f"\nTo train on without this step's update:\n  {report['command']}"])
