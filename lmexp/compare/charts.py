"""The page's charts, and the figure for a paper."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lmexp.compare.comparison import Comparison, Group
from lmexp.compare.output import CREATOR, Chart
from lmexp.compare.settings import grouped, label, show
from lmexp.compare.trials import Trial, is_number

COLOURS = 20  # ten dark ones, and then their light shades. Further groups are grey
POINTS_PER_CURVE = 500
MOST_TICKS = 8
STYLE = {
    "text.parse_math": False,  # a `$` in a setting is text
    "svg.fonttype": "none",  # the browser has fonts for more scripts than matplotlib
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def chart(x: str, y: str, draw: Callable[..., None], *arguments: Any) -> Chart:
    """What `draw(axes, *arguments)` draws."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        axes = Figure(figsize=(6.4, 3.6)).add_subplot(xlabel=show(x), ylabel=show(y))
        draw(axes, *arguments)
        return Chart(f"{show(y)} against {show(x)}", _saved(axes, "svg", {"Date": None}))


def curve_charts(comparisons: Sequence[Comparison]) -> list[Chart]:
    """Each metric, and the training loss, against tokens."""
    metrics = dict.fromkeys([*(each.metric for each in comparisons), "train/loss"])
    return [chart("tokens", metric, _draw_curves, comparisons[0].groups, metric) for metric in metrics]


def setting_charts(comparison: Comparison) -> list[Chart]:
    """The metric against each setting that differs."""
    return [chart(key, comparison.metric, _draw_setting, comparison.groups, key) for key in comparison.keys]


def as_figure(comparisons: Sequence[Comparison], file_format: str) -> bytes:
    """A panel for each metric. Its fonts are embedded as TrueType, which publishers ask for."""
    with matplotlib.rc_context(STYLE | {"pdf.fonttype": 42, "savefig.dpi": 200}):  # type: ignore[arg-type]
        panels = Figure(figsize=(6.4, 3.6 * len(comparisons))).subplots(len(comparisons), squeeze=False)[:, 0]
        for axes, comparison in zip(panels, comparisons, strict=True):
            axes.set(xlabel="tokens", ylabel=show(comparison.metric))
            _draw_curves(axes, comparisons[0].groups, comparison.metric)
        undated = {"CreationDate" if file_format == "pdf" else "Date": None}
        return _saved(panels[0], file_format, {"Creator": CREATOR, **undated})


def mean_curve(trials: list[Trial], metric: str) -> np.ndarray:
    """Rows of tokens and the mean, least and greatest value, at the steps that all of `trials` logged."""
    curves = [
        {line["step"]: (line["tokens"], line[metric]) for line in trial.records if is_number(line.get(metric))}
        for trial in trials
    ]
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    if not steps:
        return np.empty((4, 0))
    kept = np.unique(np.linspace(0, len(steps) - 1, POINTS_PER_CURVE).round().astype(int))
    tokens, values = np.array([[curve[steps[index]] for index in kept] for curve in curves]).T
    return np.array([tokens.mean(1), values.mean(1), values.min(1), values.max(1)])


def _draw_curves(axes: Axes, groups: list[Group], metric: str) -> None:
    late_values = []
    for rank, group in enumerate(groups):
        style: dict[str, Any] = {"color": colour_of(rank), "zorder": 3 - rank / len(groups)}
        tokens, mean, least, greatest = mean_curve([trial for trial in group.trials if trial.finished], metric)
        diverged = f" ({group.diverged} diverged)" if group.diverged else ""
        name = _entry(f"{rank + 1}. {label(group.settings)}{diverged}", rank, len(groups))
        axes.plot(tokens, mean, marker="o" if len(tokens) < 20 else "", markersize=4, label=name, **style)
        axes.fill_between(tokens, least, greatest, alpha=0.2, linewidth=0, **style)
        if len(tokens) == 1:  # a band would have no width
            axes.plot([*tokens] * 2, [*least, *greatest], marker="_", markersize=10, alpha=0.6, **style)
        late = tokens >= 0.1 * tokens.max(initial=0)
        late_values += [*least[late], *greatest[late]]
        for trial in group.trials:
            if not trial.finished:
                axes.plot(*mean_curve([trial], metric)[:2], ":x", markevery=slice(-1, None), **style)
    # The first steps, or a run that blew up, would flatten everything else.
    if late_values and (margin := 0.05 * (max(late_values) - min(late_values))):
        axes.set_ylim(min(late_values) - margin, max(late_values) + margin)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_setting(axes: Axes, groups: list[Group], key: str) -> None:
    """One line for each combination of the other settings."""
    groups = [group for group in groups if key in group.settings]
    values = [group.settings[key] for group in groups]
    numeric = all(map(is_number, values))
    if numeric:
        places = {show(value): value for value in values}
        if min(values) > 0 and max(values) >= 8 * min(values):
            axes.set_xscale("log")
    else:
        places = {name: place for place, name in enumerate(sorted(set(map(show, values))))}

    def other_settings(group: Group) -> str:
        return label({name: value for name, value in group.settings.items() if name != key})

    lines = grouped((group for group in groups if group.n), other_settings)
    for rank, (name, line) in enumerate(lines.items()):
        points = sorted(((places[show(group.settings[key])], group) for group in line), key=lambda point: point[0])
        entry = _entry(name, rank, len(lines)) if len(lines) > 1 else None
        means = [(place, group.mean) for place, group in points]
        axes.plot(*np.array(means).T, "o-" if numeric else "o--", color=colour_of(rank), label=entry)
        seeds = [(place, value) for place, group in points for value in group.by_seed.values()]
        axes.plot(*np.array(seeds).T, ".", color=colour_of(rank), alpha=0.4)

    # A value whose runs all failed keeps its tick. A random search has too many values to name each.
    ticks = sorted(places.items(), key=lambda tick: tick[1])[:: math.ceil(len(places) / MOST_TICKS) if numeric else 1]
    names = [f"{place:.4g}" if numeric else textwrap.fill(name, 18) for name, place in ticks]
    axes.set_xticks([place for _, place in ticks], names)
    axes.minorticks_off()


def colour_of(rank: int) -> Any:
    return matplotlib.colormaps["tab20"](2 * rank % COLOURS + 2 * rank // COLOURS) if rank < COLOURS else "0.9"


def _entry(text: str, rank: int, count: int) -> str | None:
    """In the legend, where the grey lines share one."""
    return None if rank > COLOURS else legend_text(text if rank < COLOURS else f"{count - COLOURS} more")


def legend_text(text: str) -> str:
    return textwrap.fill(f" {text}", 45)  # matplotlib hides a label that starts with an underscore


def _saved(axes: Axes, file_format: str, metadata: dict[str, Any]) -> bytes:
    """The whole figure, with a legend beside these axes."""
    if axes.get_legend_handles_labels()[1]:
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        axes.figure.figure.savefig(buffer, format=file_format, bbox_inches="tight", metadata=metadata)
    return buffer.getvalue()
