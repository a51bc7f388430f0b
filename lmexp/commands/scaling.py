"""Say how much compute each variant's runs save against the baseline's, and fit a scaling law where they give one."""

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from lmexp.commands.common import add_json, parser, print_json
from lmexp.compare.output import check_file
from lmexp.errors import UserError
from lmexp.scaling import read_results, study_of
from lmexp.scaling.report import print_study, write_page


def main(argv: list[str]) -> None:
    command = parser("scaling", __doc__)
    command.add_argument(
        "source",
        metavar="DIR_OR_CSV",
        help="a ladder, a folder of runs, or a CSV with the columns parameters, tokens, loss and perhaps variant",
    )
    command.add_argument(
        "--baseline",
        metavar="NAME",
        help="the variant to judge the others against; default: the one named baseline, or else the first",
    )
    command.add_argument(
        "--budget", type=float, metavar="FLOPS", help="give the best size and length for a run of this many FLOPs"
    )
    add_outputs(command)
    args = command.parse_args(argv)
    if args.budget is not None and not 1 <= args.budget < 1e40:
        raise UserError(f"--budget is a number of FLOPs, such as 1e21, and is {args.budget:g}.")
    if args.html:
        check_file("--html", args.html)
    report_on(args.source, args.json, args.html, {}, args.baseline, args.budget)


def add_outputs(command: ArgumentParser) -> None:
    command.add_argument("--html", type=Path, metavar="FILE", help="write a page with the verdicts and their charts")
    add_json(command)


def report_on(source: str | Path, as_json: bool, page: Path | None, extra: dict[str, Any], *options: Any) -> None:
    study = study_of(read_results(source), *options)
    if as_json:
        print_json(study.as_json() | extra)
    else:
        print_study(study)
    if page:
        write_page(study, page)
        print(f"Wrote {page}", file=sys.stderr)
