"""Write a run's model as a Hugging Face folder: safetensors, config and tokenizer."""

import shlex
from pathlib import Path

from lmexp.commands.common import (
    RUN,
    add_json,
    add_overrides,
    add_step,
    add_weights,
    parser,
    print_json,
    stdout_reserved,
)
from lmexp.console import say
from lmexp.weights.exporting import DTYPES, export_run
from lmexp.weights.loading import CODE


def main(argv: list[str]) -> None:
    command = parser("export", __doc__)
    command.add_argument("run", metavar="RUN", help=RUN)
    command.add_argument("out", metavar="OUT", type=Path, help="the folder to write, which must be new or empty")
    add_step(command)
    command.add_argument(
        "--average", help="write the mean of checkpoints: a count of the latest, steps such as 100,200, or 'all'"
    )
    command.add_argument("--dtype", choices=DTYPES, help="the dtype of the written weights; default: as trained")
    command.add_argument("--adapter", action="store_true", help="write only the LoRA adapter, in peft's format")
    add_weights(command)
    add_json(command)
    add_overrides(command)
    args = command.parse_args(argv)
    with stdout_reserved():
        choices = {key: vars(args)[key] for key in ("step", "weights", "average", "dtype", "adapter")}
        report = export_run(args.run, args.out, args.overrides, args.config_dirs, **choices)
    if args.json:
        print_json(report)
        return
    steps, how = report["steps"], how_to_load(args.out, report["architecture"], report["self_contained"])
    how = "as an adapter, which peft loads." if args.adapter else how
    what = f"the mean of steps {', '.join(map(str, steps))}" if len(steps) > 1 else f"step {steps[0]}"
    say(f"Wrote {what}{' of the moving average' * (args.weights == 'ema')} to {args.out} {how}")
    if report["note"]:
        say(report["note"])


def how_to_load(folder: Path, architecture: str | None, self_contained: bool) -> str:
    if architecture:
        return f"as a {architecture}, which plain transformers loads."
    out = shlex.quote(str(folder))
    code = f" --config-dir {shlex.quote(str(folder / CODE))}" if (folder.expanduser() / CODE).exists() else ""
    other = f"model=hf model.name={out}" if self_contained else f"this run's settings and init_from={out}"
    return (
        "in lmexp's own format, since transformers has no class for this model.\n"
        f"Load it with `lmexp generate {out}{code}` or {other}."
    )
