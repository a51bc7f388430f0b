"""Write a file that replaces only an earlier one of its kind."""

import os
import re
from pathlib import Path

from lmexp.compare.paper import CSV_COLUMNS, LATEX_HEADER
from lmexp.errors import UserError
from lmexp.store.outputs import check_output

CREATOR = "lmexp compare"  # in a figure's metadata
FIGURE_FORMATS = ("pdf", "png", "svg")
OURS = {  # how the file of each option begins. A paper's PDF may hold a figure's metadata, and begins otherwise
    "--html": rb"<!doctype html>.{0,280}<title>lmexp: ",
    "--csv": rb'"metric",[^\n]*"%s"\r?\n' % '","'.join(CSV_COLUMNS).encode(),
    "--latex": re.escape(LATEX_HEADER.encode()),
    "--figure": rb"(%%PDF-1\.4\n%%\xac\xdc \xab\xba.*/Creator \(|(\x89PNG|<\?xml).{0,1000})%s" % CREATOR.encode(),
}
MOST_BYTES_READ = 2**24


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
