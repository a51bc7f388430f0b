"""A comparison as one self-contained page."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmexp.compare import table
from lmexp.compare.comparison import Comparison
from lmexp.compare.files import check_file, write_file


def check_page(path: Path) -> None:
    check_file("--html", path)


def write_page(comparison: Comparison, path: Path, others: Sequence[Comparison] = ()) -> None:
    """`others` are of the same runs, by other metrics."""
    from lmexp.compare import charts

    comparisons = [comparison, *others]
    render_page(
        "compare",
        path,
        title=table.title(comparison),
        rankings={table.title(each): table.ranking(each) for each in comparisons},
        notes=dict.fromkeys(note for each in comparisons for note in table.notes(each)),
        warnings=dict.fromkeys(warning for each in comparisons for warning in each.warnings),
        curves=list(charts.curve_charts(comparisons)),
        settings=[chart for each in comparisons for chart in charts.setting_charts(each)],
        runs=table.runs(comparison.trials, comparison.metric),
    )


def render_page(package: str, path: Path, **values: Any) -> None:
    """From the template in one of lmexp's packages."""
    import jinja2

    templates = jinja2.Environment(loader=jinja2.PackageLoader("lmexp", "."), autoescape=True)
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    write_file("--html", path, templates.get_template(f"{package}/page.html.jinja").render(**values).encode())
