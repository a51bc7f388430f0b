"""A comparison as one self-contained page."""

import base64
import os
import re
from pathlib import Path
from typing import Any

from lmexp.compare import table
from lmexp.compare.comparison import Comparison
from lmexp.errors import UserError
from lmexp.store.outputs import check_output

OUR_PAGE = re.compile(rb"<!doctype html>.*<title>lmexp: ", re.DOTALL)


def check_page(path: Path) -> None:
    """A page replaces only an earlier page. Going by the contents covers every link to a file and every spelling."""
    check_output(f"--html {path}", path)
    # `new/../file` names a file as soon as `new` has been made.
    path = path if os.path.exists(path) else Path(os.path.realpath(path))  # noqa: PTH110
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110
    if existing.is_dir() == (existing == path) or not os.access(existing, os.W_OK):
        raise UserError(f"Cannot write {path}: give --html a file in a folder that you may write to.")
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(300)) and not OUR_PAGE.match(start):
                raise UserError(f"--html {path} would replace a file that is not a page of lmexp's: name another.")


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

    check_page(path)
    templates = jinja2.Environment(loader=jinja2.PackageLoader("lmexp", "."), autoescape=True)
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = templates.get_template(f"{package}/page.html.jinja").render(**values)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path} ({error.strerror}): give --html another file.") from error
