"""A report is a list of texts, tables and charts. It goes to the console, or to a file that replaces only its like."""

import base64
import os
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Literal, NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console

from lmexp.compare.settings import show
from lmexp.errors import UserError
from lmexp.store.outputs import check_output

CSV_COLUMNS = ["n", "mean", "std", "gap", "low", "high", "verdict"]
LATEX_HEADER = "% Written by lmexp compare."
CREATOR = "lmexp compare"  # in a figure's metadata
FIGURE_FORMATS = ("pdf", "png", "svg")
OURS = {  # how the file of each option begins. A paper's PDF may hold a figure's metadata, and begins otherwise
    "--html": rb"<!doctype html>.{0,280}<title>lmexp: ",
    "--csv": rb'"metric",[^\n]*"%s"\r?\n' % '","'.join(CSV_COLUMNS).encode(),
    "--latex": re.escape(LATEX_HEADER.encode()),
    "--figure": rb"(%%PDF-1\.4\n%%\xac\xdc \xab\xba.*/Creator \(|(\x89PNG|<\?xml).{0,1000})%s" % CREATOR.encode(),
}
MOST_BYTES_READ = 2**24
GAP = "  "  # between columns
NARROWEST = 12  # of a column of wrapped text


class Text(NamedTuple):
    kind: Literal["verdict", "heading", "note", "warning"]
    text: str


class Cells(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    is_ranked: bool = False  # a page numbers such rows, as its charts' legends do
    texts: int = 0  # how many of the last columns hold text, which a terminal may wrap


class Chart(NamedTuple):
    name: str
    svg: bytes


def remarks(notes: Iterable[str], warnings: Iterable[str]) -> list[Text]:
    return [*(Text("note", each) for each in notes), *(Text("warning", show(each)) for each in warnings)]


def plain_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)  # names and values are the user's text
    if not console.is_terminal:
        console.width = 1000  # a log file needs no folding, and a program expects a line for each row
    return console


def print_report(parts: Iterable[Text | Cells]) -> None:
    console = plain_console()
    for part in parts:
        if isinstance(part, Cells):
            lines = _table(
                [part.header, *part.rows], part.texts, console.width, "-" if console.options.ascii_only else "─"
            )
            console.out("", *lines, sep="\n")
        else:
            text = "warning: " * (part.kind == "warning") + part.text + "\n" * (part.kind == "verdict")
            style = {"warning": "yellow", "note": None}.get(part.kind, "bold")
            console.out(*_wrap(text, console.width), sep="\n", style=style)


def _table(rows: list[list[str]], texts: int, width: int, rule: str) -> Iterator[str]:
    """No figure is cut. To make room texts wrap, then each row's name gets its own line, then the table is split.

    A single column of text with long words, such as settings, goes below its row instead.
    """
    columns = [*zip(*rows, strict=True)]
    sizes = [max(cell_len(line) for cell in column for line in _wrap(cell, sys.maxsize)) for column in columns]
    figures = len(columns) - texts
    longest = max([NARROWEST, *(cell_len(word) for row in rows for cell in row[figures:] for word in cell.split())])
    for name_size in (sizes[0], 0):
        room = width - name_size - sum(sizes[1:figures]) - len(GAP) * (len(columns) - 1)
        fitted = [name_size, *sizes[1:figures], *(min(size, room // texts) for size in sizes[figures:])]
        if room >= texts * min(longest, max(sizes[figures:], default=0)):
            break
        if texts == 1 and longest > NARROWEST and room + len(GAP) >= 0:
            fitted = fitted[:figures]
            break
    else:
        if (half := len(columns) // 2 + 1) < len(columns):
            yield from _table([row[:half] for row in rows], max(half - figures, 0), width, rule)
            yield from _table([row[:1] + row[half:] for row in rows], min(texts, len(columns) - half), width, rule)
            return
        fitted = [0, width - len(GAP)]
    for row in rows:
        yield from _wrap(row[0], width) if row[0] and not name_size else ()
        for line in zip_longest(*map(_wrap, [row[0] if name_size else "", *row[1:]], fitted), fillvalue=""):
            yield GAP.join(map(set_cell_size, line, fitted)).rstrip()
        yield from (GAP * 2 + line for text in row[len(fitted) :] for line in _wrap(text, width - 2 * len(GAP)) if line)
        if row is rows[0]:
            yield rule * min(width, max(sizes[0], sum(fitted) + len(GAP) * (len(fitted) - 1)))
    yield ""


def _wrap(text: str, width: int) -> Iterator[str]:
    """At a space, or else after a comma or a slash, as in the path of a sweep's job."""
    for line in text.expandtabs().split("\n"):
        while cell_len(line) > max(width, 2):
            end = len(chop_cells(line, max(width, 2))[0])
            cuts = line.rfind(" ", 0, end + 1), line.rfind(",", 0, end), line.rfind("/", 0, end), end - 1
            cut = next(each for each in cuts if each >= 0) + 1
            yield line[:cut].rstrip()
            line = line[cut:]
        yield line


def as_page(title: str, parts: Iterable[Text | Cells | Chart]) -> bytes:
    """It is self-contained."""
    import jinja2

    templates = jinja2.Environment(loader=jinja2.PackageLoader("lmexp.compare", "."), autoescape=True, trim_blocks=True)
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return templates.get_template("page.html.jinja").render(title=title, parts=parts).encode()


def check_file(option: str, path: Path) -> None:
    """Going by the contents covers every link to a file and every spelling."""
    check_output(f"{option} {path}", path)
    if option == "--figure" and path.suffix[1:].lower() not in FIGURE_FORMATS:
        raise UserError(f"The suffix of --figure {path} gives its format: use .{', .'.join(FIGURE_FORMATS)}.")
    # `new/../file` names a file as soon as `new` has been made.
    path = path if os.path.exists(path) else Path(os.path.realpath(path))  # noqa: PTH110
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110
    if existing.is_dir() == (existing == path) or not os.access(existing, os.W_OK):
        raise UserError(f"Cannot write {path}: give {option} a file in a folder that you may write to.")
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(MOST_BYTES_READ)) and not re.match(OURS[option], start, re.DOTALL):
                kind = {"--html": "page", "--figure": "figure"}.get(option, "table")
                raise UserError(f"{option} {path} would replace a file that is not a {kind} of lmexp's: name another.")


def write_file(option: str, path: Path, content: bytes) -> None:
    check_file(option, path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path} ({error.strerror}): give {option} another file.") from error
