"""A study as tables and sentences, on the console or as one self-contained page."""

import math
from pathlib import Path
from typing import Any

from lmexp.compare.groups import CONFIDENCE
from lmexp.compare.page import render_page
from lmexp.compare.printing import plain_console, print_table
from lmexp.compare.settings import show
from lmexp.compare.table import Cells
from lmexp.console import abbreviate
from lmexp.scaling.fits import Fit
from lmexp.scaling.law import Law
from lmexp.scaling.study import Study
from lmexp.scaling.verdict import Multiplier

LAW = "L = E + A / N^alpha + B / D^beta, for N parameters and D tokens"
MOST_LENGTHS = 8  # of runs that are shown as a grid
WIDEST_RANGE = 100  # of an interval of sizes that is worth printing
NOTES = [
    f"Ranges are {CONFIDENCE:.0%} intervals. For runs, N counts every parameter, the embeddings too.",
    "A multiplier is the baseline's FLOPs to reach a loss, over the variant's, each at the best of its trained sizes.",
    "* marks an extrapolation: it rests on a size or a length over 5% beyond those that were trained.",
]


def tables(study: Study) -> dict[str, Cells]:
    def law(fit: dict[str, Any]) -> list[str]:
        error = f"{fit['held_out']['error']:+.1%}" if fit["held_out"] else "too few runs"
        return [*(_ranged(fit[name], fit["intervals"][name]) for name in Law._fields), str(fit["runs"]), error]

    def optimum(fit: dict[str, Any]) -> list[str]:
        best, ranges = fit["optimum"], fit["optimum"]["intervals"]
        if not ranges["parameters"][1] < WIDEST_RANGE * ranges["parameters"][0]:
            return [show(fit["name"]), "the runs do not say", "", ""]
        counts = [
            f"{_count(best[name])} ({' to '.join(map(_count, ranges[name]))})" for name in ("parameters", "tokens")
        ]
        return [show(fit["name"]), *counts, _ranged(best["loss"], ranges["loss"]) + " *" * best["extrapolated"]]

    verdicts = [
        [show(name), _multiplier(each.at_start), _multiplier(each.at_scale), each.words]
        for name, each in study.verdicts.items()
    ]
    laws = zip([*Law._fields, "runs", "error on the largest, left out"], *map(law, study.reports), strict=True)
    found = {
        "Measured losses, by parameters and tokens": _measured(study),
        LAW: Cells(["", *(show(fit.name) for fit in study.fits)], [list(row) for row in laws]),
        f"The best run of {study.flops:.3g} FLOPs": Cells(
            ["variant", "parameters", "tokens", "loss"], [*map(optimum, study.reports)]
        ),
        f"Compute multipliers against {show(study.fits[0].name)}": Cells(
            ["variant", "at the smallest scale", "at the largest", "verdict"], verdicts
        ),
    }
    return {title: cells for title, cells in found.items() if cells.rows}


def _measured(study: Study) -> Cells:
    """Each is a mean over the seeds. Like sizes stand together, so that the variants compare without any law."""
    lengths = sorted({tokens for fit in study.fits for tokens in fit.tokens})
    sizes = sorted(
        (
            (place, index, size)
            for index, fit in enumerate(study.fits)
            for place, size in enumerate(sorted({*fit.parameters}))
        )
    )

    def row(fit: Fit, size: float) -> list[str]:
        cells = (fit.losses[(fit.parameters == size) & (fit.tokens == tokens)] for tokens in lengths)
        return [show(fit.name), _count(size), *(f"{each.mean():.4f}" if each.size else "" for each in cells)]

    rows = [row(study.fits[index], size) for _, index, size in sizes] if len(lengths) <= MOST_LENGTHS else []
    return Cells(["variant", "parameters", *map(_count, lengths)], rows)


def _ranged(value: float, interval: list[float]) -> str:
    return "{:.4g} ({:.3g} to {:.3g})".format(value, *interval)


def _count(value: float) -> str:
    return abbreviate(value) if math.isfinite(value) and value < 1e15 else f"{value:.2g}"


def _multiplier(found: Multiplier | None) -> str:
    if found is None:
        return "no loss in common"
    low, high = found.interval
    return f"{found.value:.2f} ({low:.2f} to {high:.2f}) at loss {found.loss:.4g}" + " *" * found.extrapolated


def print_study(study: Study) -> None:
    console = plain_console()
    for title, cells in tables(study).items():
        console.print(title, style="bold")
        print_table(console, cells)
    for note in NOTES:
        console.print(note)
    for warning in study.warnings:
        console.print(f"warning: {show(warning)}", style="yellow")


def write_page(study: Study, path: Path) -> None:
    from lmexp.scaling.charts import charts

    last_first = dict(reversed(tables(study).items()))
    render_page(
        "scaling",
        path,
        title="Scaling laws",
        tables=last_first,
        notes=NOTES,
        warnings=study.warnings,
        charts=list(charts(study)),
    )
