"""Rank runs by a metric, and say whether the gaps are more than seed noise."""

import os
import sys
from pathlib import Path

from lmexp.commands.common import add_json, parser, print_json
from lmexp.compare import Comparison, write_page
from lmexp.compare.comparison import compare_by_each
from lmexp.compare.output import Text, check_file, print_report, write_file
from lmexp.compare.report import as_csv, as_latex, overview, print_ranking
from lmexp.errors import UserError
from lmexp.store.outputs import check_output

FILES = {
    "--html": "a self-contained page with the table and the curves",
    "--csv": "the table as CSV",
    "--latex": "the table as LaTeX",
    "--figure": "the curves, as .pdf, .png or .svg",
}


def main(argv: list[str]) -> None:
    command = parser("compare", __doc__)
    command.add_argument("folders", nargs="+", metavar="DIR", help="a run, a sweep or a folder of them")
    command.add_argument(
        "--metric",
        action="append",
        help="the metric to rank by; may repeat; default: the runs' run.metric, or else val/loss",
    )
    for way in ("higher", "lower"):
        meaning = f"{way} values of the --metric before this flag win; by default the metric's name decides"
        command.add_argument(
            f"--{way}-is-better", dest="metric", action="append_const", const=way == "higher", help=meaning
        )
    for option, what in FILES.items():
        command.add_argument(option, type=Path, metavar="FILE", help=f"also write {what}")
    add_json(command)
    args = command.parse_args(argv)
    files = {option: path for option in FILES if (path := getattr(args, option[2:]))}
    if len({os.path.realpath(path) for path in files.values()}) < len(files):
        raise UserError(f"Give each of {', '.join(files)} a file of its own.")
    for option, path in files.items():
        check_file(option, path)

    comparisons = compare_by_each(args.folders, _directions(args.metric or []))
    for option, path in files.items():
        for trial in comparisons[0].trials:
            check_output(f"{option} {path}", path, trial.config)
    for option, path in files.items():  # first, since `| head` ends the command as it prints
        _write(option, path, comparisons)
    for comparison in [] if args.json else comparisons:
        print_ranking(comparison)
    if len(comparisons) > 1 and not args.json:
        print_report([Text("heading", "All metrics, as mean ± std over seeds"), overview(comparisons)])
    for path in files.values():
        print(f"Wrote {path}", file=sys.stderr)
    if args.json:
        first, *others = (each.as_json() for each in comparisons)
        print_json(first | {"other_metrics": others})


def _directions(words: list[str | bool]) -> dict[str | None, bool | None]:
    """Whether higher is better, by metric. A flag is for the metric before it, or else for the first."""
    metric = next((word for word in words if isinstance(word, str)), None)
    directions: dict[str | None, bool | None] = {metric: None}
    for word in words:
        if isinstance(word, str):
            directions.setdefault(metric := word)
        else:
            directions[metric] = word
    return directions


def _write(option: str, path: Path, comparisons: list[Comparison]) -> None:
    if option == "--html":
        write_page(comparisons[0], path, comparisons[1:])
    elif option == "--figure":
        from lmexp.compare.charts import as_figure

        write_file(option, path, as_figure(comparisons, path.suffix[1:].lower()))
    else:
        write_file(option, path, (as_csv if option == "--csv" else as_latex)(comparisons))
