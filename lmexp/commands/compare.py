"""Rank runs by a metric, and say whether the gaps are more than seed noise."""

import sys
from pathlib import Path

from lmexp.commands.common import add_json, parser, print_json
from lmexp.compare import compare_runs, print_comparison, write_page
from lmexp.compare.page import check_page


def main(argv: list[str]) -> None:
    command = parser("compare", __doc__)
    command.add_argument("folders", nargs="+", metavar="DIR", help="a run, a sweep or a folder of them")
    command.add_argument("--metric", help="by default the runs' run.metric, or else val/loss")
    for flag, action in (("--higher-is-better", "store_true"), ("--lower-is-better", "store_false")):
        command.add_argument(
            flag, dest="higher", action=action, default=None, help="where the metric's name does not tell"
        )
    command.add_argument("--html", type=Path, metavar="FILE", help="also write a page with curves")
    add_json(command)
    args = command.parse_args(argv)
    if args.html:
        check_page(args.html)

    compare = compare_runs if args.json else print_comparison
    comparison = compare(args.folders, args.metric, args.higher)
    if args.html:
        write_page(comparison, args.html)
        print(f"Wrote {args.html}", file=sys.stderr)
    if args.json:
        print_json(comparison.as_json())
