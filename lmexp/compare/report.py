"""A comparison on the console, as a page, and as tables for a spreadsheet and for a paper."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lmexp.compare.comparison import Comparison, Group, compare_runs
from lmexp.compare.gaps import CONFIDENCE
from lmexp.compare.output import (
    CSV_COLUMNS,
    LATEX_HEADER,
    Cells,
    Chart,
    Text,
    as_page,
    print_report,
    remarks,
    write_file,
)
from lmexp.compare.settings import CODE, DATA, label, show
from lmexp.compare.trials import Trial, is_number

KEYS_NAMED = 8
ON_GAPS = (
    "The gap is the difference from the first line, seed by seed. It is within noise if its interval holds zero. "
    "The intervals allow for the number of lines."
)
ON_CURVES = (
    "A line is the mean of the finished seeds and its band their range. A dotted line is a run that did not finish."
)
LATEX_NAMES = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}


def print_comparison(
    folders: Iterable[str | Path], metric: str | None = None, higher_is_better: bool | None = None
) -> Comparison:
    """Compare the runs in or below `folders`, and print the ranking with its warnings."""
    comparison = compare_runs(folders, metric, higher_is_better)
    print_ranking(comparison)
    return comparison


def print_ranking(comparison: Comparison) -> None:
    print_report([Text("heading", title(comparison)), ranking(comparison)])
    if left_out := [trial for trial in comparison.trials if not trial.counts(comparison.metric)]:
        print_report([Text("heading", "Not counted"), runs(left_out, comparison.metric)])
    print_report(remarks(notes(comparison), comparison.warnings))


def write_page(comparison: Comparison, path: Path, others: Sequence[Comparison] = ()) -> None:
    """`others` are of the same runs, by other metrics."""
    from lmexp.compare.charts import curve_charts, setting_charts

    comparisons = [comparison, *others]
    parts: list[Text | Cells | Chart] = [ranking(comparison)]
    for other in others:
        parts += [Text("heading", title(other)), ranking(other)]
    all_notes = [ON_GAPS, *(note for each in comparisons for note in notes(each))]
    parts += dict.fromkeys(remarks(all_notes, (warning for each in comparisons for warning in each.warnings)))
    parts += [Text("heading", "Curves"), Text("note", ON_CURVES), *curve_charts(comparisons)]
    if charts := [chart for each in comparisons for chart in setting_charts(each)]:
        parts += [Text("heading", "Settings"), Text("note", "Large dots are means and small dots are seeds."), *charts]
    parts += [Text("heading", "Runs"), runs(comparison.trials, comparison.metric)]
    write_file("--html", path, as_page(title(comparison), parts))


def title(comparison: Comparison) -> str:
    return f"{show(comparison.metric)}, {'higher' if comparison.higher_is_better else 'lower'} is better"


def ranking(comparison: Comparison) -> Cells:
    header = ["settings", "n", "mean", "std", "gap", f"{CONFIDENCE:.0%} interval", "verdict"]
    rows = []
    for group in comparison.groups:
        gap = comparison.gaps.get(group)
        interval = "" if gap is None or gap.low is None else f"{gap.low:+#.3g} to {gap.high:+#.3g}"
        summary = [_name(comparison, group), str(group.n), number(group.mean), number(group.std, digits=2)]
        rows.append([*summary, f"{gap.difference:+#.3g}" if gap else "", interval, comparison.verdict(group)])
    return Cells(header, rows, is_ranked=True, texts=1)


def overview(comparisons: Sequence[Comparison]) -> Cells:
    """A row for each group, in the order of the first metric, and a column for each metric."""

    def cell(comparison: Comparison, group: Group) -> str:
        figures = " ± ".join(filter(None, [number(group.mean), number(group.std, digits=2)]))
        return f"{figures or '-'} (n={group.n}{', best' * (group is comparison.best)})"

    first = comparisons[0]
    rows = [
        [_name(first, group), *(cell(each, each.matching(group)) for each in comparisons)] for group in first.groups
    ]
    return Cells(["settings", *(show(each.metric) for each in comparisons)], rows)


def _name(comparison: Comparison, group: Group) -> str:
    return label(group.settings) if group.settings or len(comparison.groups) == 1 else "without these keys"


def runs(trials: list[Trial], metric: str) -> Cells:
    rows = [
        [show(run.name), str(run.seed), show(run.status), f"{run.value('step') or 0:,.0f}", number(run.value(metric))]
        for run in trials
    ]
    return Cells(["run", "seed", "status", "step", f"last {show(metric)}"], rows)


def notes(comparison: Comparison) -> list[str]:
    lines = []
    if keys := comparison.also_differ:
        more = f" and {len(keys) - KEYS_NAMED} more" if len(keys) > KEYS_NAMED else ""
        lines.append(f"Changing along with these settings: {', '.join(map(show, keys[:KEYS_NAMED]))}{more}.")
    if len(comparison.groups) > 1 and any(group.n == len(group.trials) == 1 for group in comparison.groups):
        split = {CODE, DATA}.intersection(comparison.keys)
        lines.append(
            f"One seed cannot tell a gap from noise: sweep seed=0,1,2 {'in a new run.dir' if split else 'as well'}."
        )
    counted = [group.by_seed.keys() for group in comparison.groups]
    if any(seeds & counted[0] and seeds != counted[0] for seeds in counted):
        lines.append("The settings' seeds differ. A mean is over all of them, and a paired gap over those shared.")
    return lines


def number(value: float | None, digits: int = 5) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:#.{digits}g}"


def as_csv(comparisons: Sequence[Comparison]) -> bytes:
    """A row for each metric and group."""
    keys = comparisons[0].keys
    rows: list[list[Any]] = [["metric", *keys, *CSV_COLUMNS]]
    for comparison in comparisons:
        for group in comparison.groups:
            gap = comparison.gaps.get(group) or (None, None, None)
            figures = group.n, group.mean, group.std, *gap[:3], comparison.verdict(group)
            settings = (value if is_number(value := group.settings.get(key, "")) else show(value) for key in keys)
            rows.append([comparison.metric, *settings, *figures])
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue().encode()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + show(cell)


def as_latex(comparisons: Sequence[Comparison]) -> bytes:
    """A row for each group, in the order of the first metric, and a column for each metric."""
    first, keys = comparisons[0], comparisons[0].keys
    arrows = (r"$\uparrow$" if each.higher_is_better else r"$\downarrow$" for each in comparisons)
    metrics = (f"{_escaped(each.metric)} {arrow}" for each, arrow in zip(comparisons, arrows, strict=True))
    rows = [[*map(_escaped, keys), "$n$", *metrics]]
    for group in first.groups:
        settings = (_escaped(group.settings.get(key, "")) for key in keys)
        seeds = f"{group.n} ({group.diverged} diverged)" if group.diverged else str(group.n)
        rows.append([*settings, seeds, *(_mean(each, each.matching(group), group.n) for each in comparisons)])
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [
        rf"{LATEX_HEADER} It needs \usepackage{{booktabs}}.",
        "% Mean and standard deviation over n seeds. Bold beats every other row by more than seed noise.",
        rf"\begin{{tabular}}{{{'l' * len(keys)}{'r' * (1 + len(comparisons))}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""),
    ]
    return "\n".join(lines).encode()


def _mean(comparison: Comparison, group: Group, seeds: int) -> str:
    if not group.n:
        return "--"
    text = r" \pm ".join(filter(None, [number(group.mean), number(group.std, digits=2)])).replace(",", "{,}")
    text = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text)
    text = rf"$\mathbf{{{text}}}$" if group is comparison.best else f"${text}$"
    return text if group.n == seeds else f"{text} ($n={group.n}$)"


def _escaped(value: Any) -> str:
    """Braces also keep `[` and `*` from the row before, and `--` and quotes from becoming ligatures."""
    text = re.sub(
        r"[\\~^<>|&%$#_{}]",
        lambda found: rf"\{LATEX_NAMES[each]}{{}}" if (each := found[0]) in LATEX_NAMES else rf"\{each}",
        show(value),
    )
    return re.sub(r"[\[*`]|([-',])(?=\1)", r"{\g<0>}", text)
