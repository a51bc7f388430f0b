"""Rank runs by a metric, and say whether the gaps are more than seed noise."""

import sys
from pathlib import Path

from lmexp.commands.common import parser, print_json
from lmexp.compare import compare_runs, print_comparison, write_page


def main(argv: list[str]) -> None:
    command = parser("compare", __doc__)
    command.add_argument("folders", nargs="+", metavar="DIR", help="a run, a sweep or a folder of them")
    command.add_argument("--metric", help="val/loss by default")
    for flag, action in (("--higher-is-better", "store_true"), ("--lower-is-better", "store_false")):
        command.add_argument(
            flag, dest="higher", action=action, default=None, help="where the metric's name does not tell"
        )
    command.add_argument("--html", type=Path, metavar="FILE", help="also write a page with curves")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    options = command.parse_args(argv)

    compare = compare_runs if options.json else print_comparison
    comparison = compare(options.folders, options.metric, options.higher)
    if options.html:
        write_page(comparison, options.html)
        print(f"Wrote {options.html}", file=sys.stderr)
    if options.json:
        print_json(comparison.as_json())
