"""The page's charts, as SVG."""

from collections.abc import Callable, Iterator

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import (
    EngFormatter,
    FormatStrFormatter,
    LogLocator,
    MaxNLocator,
    NullFormatter,
    NullLocator,
    PercentFormatter,
)

from lmexp.compare.charts import COLOURS, STYLE, as_svg, colour_of, legend_text, new_axes
from lmexp.compare.settings import show
from lmexp.scaling.fits import Fit
from lmexp.scaling.study import Study
from lmexp.scaling.verdict import Verdict

MOST_CURVES = 12  # of a variant's sizes
POINTS_PER_CURVE = 50
LONGEST_BAR = 4  # as a factor, where an interval has no end


def multiplier_charts(study: Study, ranked: list[tuple[str, Verdict]]) -> Iterator[tuple[str, bytes]]:
    """Of the best variants, as many as there are colours."""
    for cost, verdicts in (("FLOPs", study.verdicts), ("the clock", study.by_the_clock)):
        if verdicts:
            with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
                shown = {name: verdicts[name] for name, _ in ranked[:COLOURS] if name in verdicts}
                yield f"multiplier by {cost} against parameters", as_svg(multiplier_chart(shown, cost))


def multiplier_chart(verdicts: dict[str, Verdict], cost: str) -> Axes:
    axes = new_axes("parameters", f"multiplier by {cost}")
    axes.set(xscale="log", yscale="log")
    axes.axhline(1, color="0.3", linewidth=0.8)
    for rank, (name, verdict) in enumerate(verdicts.items()):
        sizes = np.array([each.parameters for each in verdict.by_size]) * 1.02**rank  # so that no bar hides another
        values, low, high = np.array([[each.multiplier.value, *each.multiplier.interval] for each in verdict.by_size]).T
        bars = np.abs(np.clip([low, high], values / LONGEST_BAR, values * LONGEST_BAR) - values)
        axes.errorbar(sizes, values, bars, fmt="o-", capsize=3, color=colour_of(rank), label=legend_text(show(name)))
    for axis, formatter in ((axes.xaxis, EngFormatter(sep="")), (axes.yaxis, FormatStrFormatter("%.3g"))):
        low, high = axis.get_view_interval()
        locator = MaxNLocator(6, steps=[1, 2, 5, 10]) if high < 10 * low else LogLocator(subs=(1, 3))
        axis.set(major_locator=locator, major_formatter=formatter, minor_locator=NullLocator())
    return axes


def law_charts(study: Study) -> Iterator[tuple[str, bytes]]:
    drawings: list[tuple[str, str, Callable[[Axes, Fit, str], None]]] = [
        ("FLOPs", "loss", draw_curves),
        ("FLOPs", "residual", _draw_residuals),
        ("parameters", "residual", _draw_residuals),
    ]
    for x, y, draw in drawings if study.fits else ():
        with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
            yield f"{y} against {x}", as_svg(chart(study, x, y, draw))


def chart(study: Study, x: str, y: str, draw: Callable[[Axes, Fit, str], None]) -> Axes:
    axes = new_axes(x, y)
    axes.set_xscale("log")
    axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
    for rank, fit in enumerate(study.fits.values()):
        draw(axes, fit, colour_of(rank))
    return axes


def draw_curves(axes: Axes, fit: Fit, colour: str) -> None:
    """The runs; the law along each size; and the least FLOPs in which any of the sizes reaches each loss."""
    axes.plot(fit.flops, fit.losses, "o", markersize=3.5, color=colour, label=legend_text(show(fit.name)))
    sizes = np.unique(fit.parameters)
    tokens = np.geomspace(fit.tokens.min(), fit.tokens.max(), POINTS_PER_CURVE)
    for size in sizes if len(sizes) <= MOST_CURVES else ():
        axes.plot(
            6 * size * fit.overhead(size) * tokens, fit.law.loss(size, tokens), color=colour, linewidth=0.6, alpha=0.6
        )
    losses = np.linspace(fit.fitted.min(), fit.fitted.max(), POINTS_PER_CURVE)
    axes.plot(
        [fit.flops_to_reach(loss, fit.law, (sizes[0], sizes[-1])) for loss in losses], losses, color=colour, linewidth=2
    )


def _draw_residuals(axes: Axes, fit: Fit, colour: str) -> None:
    places = fit.flops if axes.get_xlabel() == "FLOPs" else fit.parameters
    axes.axhline(0, color="0.5", linewidth=0.6)
    axes.plot(places, fit.losses / fit.fitted - 1, "o", markersize=3.5, color=colour, label=legend_text(show(fit.name)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
