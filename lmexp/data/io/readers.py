"""Read users' files as text or as records: plain text, JSON lines, JSON, CSV, Parquet and Arrow."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from lmexp.data.io.files import CHUNK_CHARS, format_of, open_text, without_credentials
from lmexp.data.io.finding import find_files
from lmexp.data.io.json_reader import JsonValues, is_json_array, parse_line
from lmexp.data.io.record import Record, Unparsed, too_large
from lmexp.data.io.table_reader import table_records
from lmexp.data.limits import MAX_RECORD_CHARS
from lmexp.errors import UserError


def read_records(
    path: str | Path | Sequence[str], *, key: str = "path", split: str = "train", subset: str | None = None
) -> Iterator[Record]:
    """Each record of a file, folder, glob or hub data set. `key` is the override that messages name."""
    for file in find_files(path, key, split=split, subset=subset).files:
        yield from file_records(file)


def read_text(path: str | Path, *, key: str = "path") -> str:
    """A whole UTF-8 file, compressed or not, without a byte order mark and with LF line ends."""
    if not Path(path).expanduser().is_file():
        raise UserError(f"{key}: there is no file at {without_credentials(str(path))}.")
    return "".join(text_chunks(str(Path(path).expanduser())))


def text_chunks(file: str) -> Iterator[str]:
    with open_text(file) as text:
        while chunk := text.read(CHUNK_CHARS):
            yield chunk


def file_records(file: str) -> Iterator[Record]:
    return (parse() for parse in unparsed_rows(file))


def unparsed_rows(file: str, column: str | None = None) -> Iterator[Unparsed]:
    """Given a `column`, a table's other columns may be left out."""
    form = format_of(file)
    if form in ("parquet", "arrow"):
        yield from (partial(Record, *record) for record in table_records(file, column=column))
        return
    with open_text(file, errors="surrogateescape" if form == "jsonl" else "strict") as text:
        if form == "csv":
            yield from _csv_rows(file, text)
        elif form == "jsonl" and not is_json_array(text.buffer):
            # Unlike a loop, these iterators keep no long line alive while a stream's other readers have their turn.
            yield from filter(None, map(partial(_unparsed_line, file), itertools.count(1), _lines(file, text)))
        else:
            text.reconfigure(errors="strict")
            yield from JsonValues(file, text)


def _unparsed_line(file: str, number: int, line: str) -> Unparsed | None:
    return None if line.isspace() else partial(parse_line, f"{file}:{number}", line)


def _lines(file: str, text: IO[str]) -> Iterator[str]:
    numbers = itertools.count(1)

    def read() -> str:
        number, line = next(numbers), text.readline(MAX_RECORD_CHARS + 1)
        if len(line) > MAX_RECORD_CHARS:
            raise too_large(f"{file}:{number}")
        return line

    return iter(read, "")


def _csv_reader(file: str, lines: Iterator[str]) -> Any:
    """The header shows the delimiter, and whether a space follows it."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines, ahead = itertools.tee(lines)
    header = next(filter(str.strip, ahead), "")
    delimiter = max("\t,;" if ".tsv" in Path(file.lower()).suffixes else ",;\t", key=header.count)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)


def _csv_rows(file: str, text: IO[str]) -> Iterator[Unparsed]:
    reader = _csv_reader(file, _lines(file, text))
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            where, line = f"{file}:{line}", reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise UserError(f"{where}: the header has two columns named {twice[0]!r}.")
            else:
                yield partial(_csv_record, where, header, cells)
    except csv.Error as error:
        raise UserError(f"{file}:{line}: this is not valid CSV: {error}.") from None


def _csv_record(where: str, header: list[str], cells: list[str]) -> Record:
    if len(cells) < len(header) or any(cells[len(header) :]):
        raise UserError(
            f"{where}: this row has {len(cells)} fields and the header has {len(header)}. "
            "The first line must name the columns, and text that holds the delimiter needs quotes."
        )
    return Record(where, dict(zip(header, cells, strict=False)))
