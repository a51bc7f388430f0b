"""A comparison as one self-contained page."""

import base64
from pathlib import Path
from typing import Any

from lmexp.compare import table
from lmexp.compare.comparison import Comparison
from lmexp.errors import UserError


def write_page(comparison: Comparison, path: Path) -> None:
    from lmexp.compare import charts

    render_page(
        "compare",
        path,
        title=table.title(comparison),
        ranking=table.ranking(comparison),
        notes=table.notes(comparison),
        warnings=comparison.warnings,
        curves=list(charts.curve_charts(comparison)),
        settings=list(charts.setting_charts(comparison)),
        runs=table.runs(comparison.trials, comparison.metric),
    )


def render_page(package: str, path: Path, **values: Any) -> None:
    """From the template in one of lmexp's packages."""
    import jinja2

    templates = jinja2.Environment(loader=jinja2.PackageLoader("lmexp", "."), autoescape=True)
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = templates.get_template(f"{package}/page.html.jinja").render(**values)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path} ({error.strerror}): give --html another file.") from error
