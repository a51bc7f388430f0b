"""The one reader of users' files: plain text, JSON lines, JSON, CSV, Parquet and Arrow."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

from lmexp.data.files import brief, find_files, format_of, open_bytes
from lmexp.errors import UserError

MAX_RECORD_CHARS = 64 * 2**20
CHUNK_CHARS = 2**18


class Record(NamedTuple):
    where: str  # file:line, or in a table file:row
    fields: dict[str, Any]

    def get(self, name: str) -> Any:
        """A field's value, in whatever letter case its name is written; None if there is no such field."""
        if name in self.fields:
            return self.fields[name]
        return next((value for key, value in self.fields.items() if _fold(key) == _fold(name)), None)

    def require(self, name: str, fix: str = "") -> Any:
        """Like `get`, but the field must be there, if only as a null."""
        if name not in self.fields and _fold(name) not in map(_fold, self.fields):
            raise self.error(f"there is no column {name!r}, only: {self.columns}. {fix}".strip())
        return self.get(name)

    @property
    def columns(self) -> str:
        return ", ".join(repr(key[:40]) for key in itertools.islice(self.fields, 30)) or "none"

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.where}: {cause}")


def read_records(
    path: str | Path | Sequence[str], *, key: str = "path", split: str = "train", subset: str | None = None
) -> Iterator[Record]:
    """Each record of a file, folder, glob or hub data set. `key` is the override that messages name."""
    for file in find_files(path, key, split=split, subset=subset).files:
        yield from file_records(file)


def read_text(path: str | Path, *, key: str = "path") -> str:
    """A whole UTF-8 file, compressed or not, without a byte order mark and with LF line ends."""
    if not Path(path).expanduser().is_file():
        raise UserError(f"{key}: there is no file at {brief(ValueError(path))}.")
    return "".join(text_chunks(str(Path(path).expanduser())))


def text_chunks(file: str) -> Iterator[str]:
    with open_text(file) as text:
        while chunk := text.read(CHUNK_CHARS):
            yield chunk


def file_records(file: str) -> Iterator[Record]:
    form = format_of(file)
    if form in ("parquet", "arrow"):
        yield from table_records(file)
        return
    with open_text(file) as text:
        if form == "csv":
            yield from _csv_records(file, text)
        elif form == "jsonl" and not is_json_array(text.buffer):
            for number, line in enumerate(_lines(file, text), 1):
                if not line.isspace():
                    yield parse_line(f"{file}:{number}", line)
        else:
            yield from _JsonValues(file, text)


@contextmanager
def open_text(file: str) -> Iterator[io.TextIOWrapper]:
    with open_bytes(file) as stream:
        if b"\0" in stream.peek(512)[:512]:  # type: ignore[attr-defined]
            raise UserError(f"{file}:1: this is UTF-16 or binary data, not UTF-8 text. Save it as UTF-8.")
        try:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise not_utf8(file) from None


def not_utf8(file: str) -> UserError:
    """Names the first line at fault, which takes a second reading."""
    with open_bytes(file) as stream:
        text, line = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape"), 1
        while chunk := text.read(CHUNK_CHARS):
            fault = re.search("[\udc80-\udcff]", chunk)
            line += chunk.count("\n", 0, fault.start() if fault else None)
            if fault:
                break
    return UserError(f"{file}:{line}: this is not UTF-8 text. Save the file with the encoding UTF-8.")


def is_json_array(stream: Any) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?\s*\[", stream.peek(512)) is not None


def too_large(where: str) -> UserError:
    return UserError(f"{where}: this record is over the limit of {MAX_RECORD_CHARS // 2**20} MiB. Split it.")


def parse_line(where: str, line: str) -> Record:
    try:
        return _record(where, json.loads(line.strip()))
    except (ValueError, RecursionError) as error:
        raise _not_json(where, error) from None


def _not_json(where: str, error: Exception) -> UserError:
    cause = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if isinstance(error, json.JSONDecodeError)
        else brief(error)
    )
    return UserError(f"{where}: this is not valid JSON: {cause}.")


def _record(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where}: a record must be a JSON object with named fields, not {value!r:.40}.")
    return Record(where, value)


def _fold(name: str) -> str:
    return name.strip().lower()


def _lines(file: str, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_large(f"{file}:{number}")
        yield line


def _csv_records(file: str, text: IO[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines, ahead = itertools.tee(_lines(file, text))
    delimiter = max(
        "\t,;" if ".tsv" in Path(file.lower()).suffixes else ",;\t",
        key=next(filter(str.strip, ahead), "").count,
    )
    del ahead  # or tee would keep every line for it
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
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
            elif len(cells) < len(header) or any(cells[len(header) :]):
                raise UserError(
                    f"{where}: this row has {len(cells)} fields and the header has {len(header)}. "
                    f"The first line must name the columns, and text that holds {delimiter!r} needs quotes."
                )
            else:
                yield Record(where, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise UserError(f"{file}:{line}: this is not valid CSV: {error}.") from None


class _JsonValues:
    """The items of a JSON array, or objects that follow each other, without holding the whole file."""

    def __init__(self, file: str, text: IO[str]) -> None:
        self.file, self.text = file, text
        self.buffer, self.offset, self.line = "", 0, 1

    def __iter__(self) -> Iterator[Record]:
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise UserError(f"{self.file}:{self.line}: this is not valid JSON: expected ',' or ']'.")

    def _value(self) -> Record:
        where = f"{self.file}:{self.line}"
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.buffer, self.offset)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if cut_short and len(self.buffer) - self.offset > MAX_RECORD_CHARS:
                    raise too_large(where) from None
                line = self.line + self.buffer.count("\n", self.offset, error.pos)
                if not (cut_short and self._read_more()):
                    raise UserError(
                        f"{self.file}:{line}: this is not valid JSON: {error.msg.removesuffix(' at')}."
                    ) from None
            except (ValueError, RecursionError) as error:
                raise _not_json(where, error) from None
            else:
                self._advance(end)
                return _record(where, value)

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while not (found := re.compile(r"\S").search(self.buffer, self.offset)):
            self._advance(len(self.buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, mark: str) -> bool:
        if taken := self._peek() == mark:
            self.offset += 1
        return taken

    def _advance(self, offset: int) -> None:
        self.line += self.buffer.count("\n", self.offset, offset)
        self.offset = offset

    def _read_more(self) -> bool:
        rest = self.buffer[self.offset :]
        more = self.text.read(min(max(CHUNK_CHARS, len(rest)), MAX_RECORD_CHARS + 1 - len(rest)))
        self.buffer, self.offset = rest + more, 0
        return bool(more)


def table_records(
    file: str, part: tuple[Fraction | int, Fraction | int] = (0, 1), skip: int = 0
) -> Iterator[Record]:
    """The rows in this fraction of a Parquet or Arrow file, less the first `skip`. It seeks to them."""
    import pyarrow.parquet

    with open_bytes(file) as stream:
        try:
            if format_of(file) == "parquet":
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                sizes = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
            else:
                table = None
                sizes = [len(batch) for batch in _arrow_batches(file, stream)]
            first, last = int(part[0] * sum(sizes)) + skip, int(part[1] * sum(sizes))
            groups = (
                (table.iter_batches(256, [group], use_threads=False) for group in range(len(sizes)))
                if table
                else ([batch] for batch in _arrow_batches(file, stream))
            )
            for group, row, size in zip(groups, itertools.accumulate(sizes, initial=0), sizes, strict=False):
                for batch in group if row < last and row + size > first else ():
                    start = max(first, row)
                    wanted = batch.slice(min(start - row, len(batch)), max(last - start, 0))
                    for number, fields in enumerate(wanted.to_pylist(), start + 1):
                        yield Record(f"{file}:{number}", fields)
                    row += len(batch)
        except pyarrow.ArrowException as error:
            raise UserError(f"{file} is not a whole {format_of(file)} file: {brief(error)}") from None


def _arrow_batches(file: str, stream: IO[bytes]) -> Iterator[Any]:
    import pyarrow.ipc

    stream.seek(0)
    if stream.read(6) == b"ARROW1":
        reader = pyarrow.ipc.open_file(stream)
        return map(reader.get_batch, range(reader.num_record_batches))
    stream.seek(0)
    return iter(pyarrow.ipc.open_stream(stream))
