"""Show what differs between two runs in config, data, code and packages, and where their curves part."""

from pathlib import Path
from typing import Any

from lmexp.commands.common import add_json, parser, print_json
from lmexp.compare.difference import ROUNDING, diff_runs
from lmexp.compare.settings import show
from lmexp.config.keys import is_layout
from lmexp.console import counted, printable, say
from lmexp.errors import UserError
from lmexp.store import RunFolder

MOST_ROUNDING = 1e-2  # of a loss, as `lmexp verify` allows in 16 bits


def main(argv: list[str]) -> None:
    command = parser("diff", __doc__)
    command.add_argument("runs", nargs=2, metavar="RUN", help="the two runs' folders")
    command.add_argument(
        "--tolerance",
        type=float,
        default=ROUNDING,
        help="the largest relative difference between losses that counts as rounding; default: %(default)s",
    )
    add_json(command)
    args = command.parse_args(argv)
    if not 0 <= args.tolerance < 1:
        raise UserError(f"--tolerance is a share of the loss, from 0 to below 1, and is {args.tolerance}.")
    first, second = (RunFolder(Path(run).expanduser()) for run in args.runs)
    report = diff_runs(first, second, args.tolerance)
    if args.json:
        print_json(report)
    else:
        say(f"{first.path} -> {second.path}\n{describe(report, args.tolerance)}")


def describe(report: dict[str, Any], tolerance: float) -> str:
    config = report["config"]
    topics = {
        "experiment": {key: values for key, values in config.items() if not is_layout(key)},
        "how it was run": {key: values for key, values in config.items() if is_layout(key)},
        **{topic: report[topic] for topic in ("data", "code", "packages", "hardware")},
    }
    lines = []
    for topic, pairs in topics.items():
        if pairs:
            lines.append(f"\n{topic.capitalize()}:")
            lines += [f"  {show(key)}: {show(one):.100} -> {show(other):.100}" for key, (one, other) in pairs.items()]
    if report["patch"]:
        lines.append("\n" + printable(report["patch"]))
    if same := [topic for topic, pairs in topics.items() if not pairs]:
        lines.append(f"\nThe same: {', '.join(same)}.")
    endings = " -> ".join("{status} at step {step:,}".format(**each) for each in report["endings"])
    lines += [f"\nStatus: {endings}", _describe_curves(report, tolerance)]
    if report["first_difference"] and {"experiment", "data", "code"} <= set(same):
        lines.append(_describe_cause(report["largest_difference"]))
    return "\n".join(lines)


def _describe_cause(largest: float | None) -> str:
    if largest is None or largest > MOST_ROUNDING:
        return "The experiment is the same, yet the losses differ by over 1%. `lmexp verify` checks a layout in fp32."
    return (
        f"The experiment is the same, and the losses never differ by more than {100 * largest:.2g}%. "
        "That is likely rounding, which grows with the steps and is coarser in 16 bits."
    )


def _describe_curves(report: dict[str, Any], tolerance: float) -> str:
    steps = f"the {counted(report['compared_steps'], 'step')} that both logged"
    if parting := report["first_difference"]:
        one, other = ("not finite" if value is None else f"{value:.7g}" for value in parting["values"])
        return f"The curves part at step {parting['step']:,}, where {parting['metric']} is {one} and {other}."
    if not report["compared_steps"]:
        return "The runs have logged no step in common."
    if inexact := report["first_inexact_step"]:
        return f"The curves agree within {tolerance:g} over {steps}, and are first inexact at step {inexact:,}."
    return f"The curves are identical over {steps}."
