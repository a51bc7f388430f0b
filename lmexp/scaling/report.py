"""A study as sentences and tables, with the answer first: on the console, or as one self-contained page."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmexp.compare.gaps import CONFIDENCE
from lmexp.compare.output import Cells, Chart, Text, as_page, plain_console, print_report, remarks, write_file
from lmexp.compare.settings import show
from lmexp.console import abbreviate
from lmexp.scaling.law import Law
from lmexp.scaling.study import Study
from lmexp.scaling.verdict import GROWS, NONE_FOUND, NOT_MEASURED, SAYS, SHRINKS, Multiplier, Verdict

LAW = "L = E + A / N^alpha + B / D^beta, for N parameters and D tokens"
WIDEST_RANGE = 100  # of an interval of sizes that is worth printing
PICTURE, WIDE = 17, 110  # characters: of the intervals' picture, and of a console with room for the scores too
ON_LAWS = (
    "A dot is a run, a thin line the law at one size, and a thick line the least compute that reaches each loss. A "
    "residual is how far a run's loss lies above the law. A pattern among them means that the law does not fit."
)


def print_study(study: Study) -> None:
    tables = _tables(study, picture=True, scores=plain_console().width >= WIDE)
    print_report([*(Text("verdict", each) for each in sentences(study)), *tables, *_remarks(study)])


def write_page(study: Study, path: Path) -> None:
    from lmexp.scaling.charts import law_charts, multiplier_charts

    parts: list[Text | Cells | Chart] = [Text("verdict", each) for each in sentences(study)]
    parts += [*multiplier_charts(study), *_tables(study, picture=False, scores=True), *_remarks(study)]
    if study.fits:
        parts += [Text("heading", "Curves and residuals"), Text("note", ON_LAWS), *law_charts(study)]
    write_file("--html", path, as_page("Compute multipliers" if study.verdicts else "Scaling laws", parts))


def sentences(study: Study) -> list[str]:
    """The best variant's first."""
    found = [_sentence(study, name, verdict) for name, verdict in study.verdicts.items()]
    return found + [
        f"{show(name)} has no verdict: {show(' '.join(why.split())).rstrip('.')}."
        for name, why in study.unjudged.items()
    ]


def _sentence(study: Study, name: str, verdict: Verdict) -> str:
    sizes = verdict.by_size
    where = f"at {_count(sizes[-1].parameters)} parameters"
    where = where if verdict.is_at_largest or len(sizes) == 1 else f"over {len(sizes)} sizes"
    baseline = "the baseline" if study.baseline.lower() == "baseline" else show(study.baseline)
    text = f"{show(name)} {SAYS[verdict.words]} {baseline}: "
    text += f"its compute multiplier is {_multiplier(verdict.multiplier)} {where}."
    if timed := study.by_the_clock.get(name):
        text += f" By the clock it is {_multiplier(timed.multiplier)}"
        text += "." if timed.words == verdict.words else f", where the verdict differs: {timed.words}."
    trends = {NONE_FOUND: "No trend with {} was found.", NOT_MEASURED: "A trend with {} is not measured."}
    for what, trend in (("size", verdict.size_trend), ("length", verdict.length_trend)):
        text += " " + trends.get(trend, f"The multiplier {trend} with {{}}.").format(what)
    if verdict.length_trend in (GROWS, SHRINKS) and verdict.at_start:
        text += f" In shorter runs, at {verdict.at_start.loss:.3g}, it is {_multiplier(verdict.at_start)}."
    if verdict.is_at_largest and verdict.size_trend == NONE_FOUND and sizes[-1].seeds:
        text += " The multiplier does differ between the sizes, which their longer training may explain."
    return text


def _tables(study: Study, picture: bool, scores: bool) -> Iterator[Text | Cells]:
    for name in study.verdicts:
        yield from (Text("heading", show(name)), _by_size(study, name, picture, scores))
    if laws := [each for each in study.reports if each["name"] in study.fits]:
        rows = zip([*Law._fields, "runs", "error on the largest, left out"], *map(_law, laws), strict=True)
        yield Text("heading", LAW)
        yield Cells(["", *(show(each["name"]) for each in laws)], [list(row) for row in rows])
        yield Text("heading", f"The best run of {study.flops:.3g} FLOPs")
        yield Cells(["variant", "parameters", "tokens", "loss"], [*map(_optimum, laws)])


def _law(fit: dict[str, Any]) -> list[str]:
    error = f"{fit['held_out']['error']:+.1%}" if fit["held_out"] else "too few runs"
    return [*(_ranged(fit[name], fit["intervals"][name]) for name in Law._fields), str(fit["runs"]), error]


def _optimum(fit: dict[str, Any]) -> list[str]:
    best, ranges = fit["optimum"], fit["optimum"]["intervals"]
    if not ranges["parameters"][1] < WIDEST_RANGE * ranges["parameters"][0]:
        return [show(fit["name"]), "the runs do not say", "", ""]
    counts = [f"{_count(best[name])} ({' to '.join(map(_count, ranges[name]))})" for name in ("parameters", "tokens")]
    return [show(fit["name"]), *counts, _ranged(best["loss"], ranges["loss"]) + " *" * best["extrapolated"]]


def _by_size(study: Study, name: str, picture: bool, scores: bool) -> Cells:
    sizes, timed = study.verdicts[name].by_size, study.by_the_clock.get(name)
    ends = [abs(math.log(end)) for each in sizes for end in each.multiplier.interval if 0 < end < math.inf]
    reach = min(max(ends, default=0) + 0.01, math.log(4))
    scale = f"{math.exp(-reach):.2f}".ljust(PICTURE // 2) + "1" + f"{math.exp(reach):.2f}".rjust(PICTURE // 2)
    clock = {each.parameters: _multiplier(each.multiplier) for each in timed.by_size} if timed else {}
    columns = {
        "parameters": [_count(each.parameters) for each in sizes],
        "tokens": [_count(each.tokens) for each in sizes if scores],
        "seeds": [str(each.seeds) for each in sizes if each.seeds],
        "baseline": [f"{each.baseline_loss:.4g}" for each in sizes if scores],
        show(study.results.metric): [f"{each.loss:.4g}" for each in sizes if scores],
        "by FLOPs": [_multiplier(each.multiplier) for each in sizes],
        scale: [_drawn(each.multiplier, reach) for each in sizes if picture],
        "by the clock": [clock.get(each.parameters, "") for each in sizes if clock],
    }
    shown = {header: cells for header, cells in columns.items() if cells}
    return Cells(list(shown), [list(row) for row in zip(*shown.values(), strict=True)])


def _drawn(multiplier: Multiplier, reach: float) -> str:
    def place(value: float) -> int:
        return round(PICTURE // 2 * (1 + max(-1, min(1, math.log(max(value, 1e-9)) / reach))))

    low, high = map(place, multiplier.interval)
    line = ["-" if low <= index <= high else " " for index in range(PICTURE)]
    line[place(1)] = "+" if low <= place(1) <= high else "|"
    line[place(multiplier.value)] = "o"
    return "".join(line)


def _remarks(study: Study) -> list[Text]:
    results, found = study.results, []
    if study.verdicts:
        allowed = [f"{study.comparisons} comparisons"] * (study.comparisons > 1)
        allowed += ["the tuning"] * bool(results.tunings) + ["adding seeds"] * results.is_sequential
        found.append("A multiplier is the baseline's cost of reaching a score, over the variant's: above 1 is a gain.")
        allowance = f", allowing for {' and for '.join(allowed)}" if allowed else ""
        found.append(f"Ranges are {CONFIDENCE:.0%} intervals{allowance}.")
        found += ["They take each run's rate to be the best one, as a ladder ensures."] * (not results.tunings)
    elif results.is_ladder and not study.unjudged:
        found.append(f"The baseline has {len(results.points)} runs. To try an idea against it, add a --variant.")
    if study.fits:
        found.append(f"A law's ranges are {CONFIDENCE:.0%} intervals. For runs, N counts the embeddings too.")
        found.append("* marks an extrapolation: it rests on a size or a length over 5% beyond those that were trained.")
    if not results.is_ladder:
        unfitted = [f"The runs of {show(name)} give no scaling law: {why}." for name, why in study.unfitted.items()]
        found += unfitted if study.fits else unfitted[:1]
    return remarks(found + results.notes, study.warnings)


def _ranged(value: float, interval: list[float]) -> str:
    return "{:.4g} ({:.3g} to {:.3g})".format(value, *interval)


def _count(value: float) -> str:
    return abbreviate(value) if math.isfinite(value) and value < 1e15 else f"{value:.2g}"


def _multiplier(found: Multiplier) -> str:
    low, high = found.interval
    if found.bound:
        return f"at least {low:.2f}" if found.bound > 0 else f"at most {high:.2f}"
    return f"{found.value:.2f} ({low:.2f} to {high:.2f})" + " *" * found.extrapolated
