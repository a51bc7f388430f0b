"""Fit a scaling law to each variant's runs, and say how much compute each saves against the baseline."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from lmexp.commands.common import add_json, parser, print_json
from lmexp.compare.page import check_page
from lmexp.errors import UserError
from lmexp.scaling import fit_laws, read_points
from lmexp.scaling.report import print_study, write_page


def main(argv: list[str]) -> None:
    command = parser("scaling", __doc__)
    command.add_argument("source", metavar="DIR_OR_CSV", help="a CSV has parameters, tokens, loss and perhaps variant")
    command.add_argument("--baseline", metavar="NAME", help="by default the variant named baseline, or else the first")
    command.add_argument(
        "--budget", type=float, metavar="FLOPS", help="give the best size and length for a run of so many"
    )
    add_outputs(command)
    args = command.parse_args(argv)
    if args.budget is not None and not 1 <= args.budget < 1e40:
        raise UserError(f"--budget is a number of FLOPs, such as 1e21, and is {args.budget:g}.")
    if args.html:
        check_page(args.html)
    report_on(args.source, args, {}, args.baseline, args.budget)


def add_outputs(command: ArgumentParser) -> None:
    command.add_argument("--html", type=Path, metavar="FILE", help="also write a page with the curves and residuals")
    add_json(command)


def report_on(
    source: str | Path, args: Namespace, extra: dict[str, Any], baseline: str | None = None, flops: float | None = None
) -> None:
    points, warnings = read_points(source)
    study = fit_laws(points, baseline, flops, warnings)
    if args.json:
        print_json(study.as_json() | extra)
    else:
        print_study(study)
    if args.html:
        write_page(study, args.html)
        print(f"Wrote {args.html}", file=sys.stderr)
