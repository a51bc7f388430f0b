"""Divide files into parts of equal size for a stream, and read a part from any document on."""

import io
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from lmexp.data.documents import check_not_tokens, text_of
from lmexp.data.files import compression_of, format_of, is_plain_text, open_bytes, open_text
from lmexp.data.hub_file import HubFile
from lmexp.data.json_reader import is_json_array, parse_line
from lmexp.data.readers import file_records
from lmexp.data.record import MAX_RECORD_CHARS, too_large
from lmexp.data.table_reader import table_records
from lmexp.errors import UserError

TEXT_DOCUMENT_BYTES = 2**16  # a stream ends a text file's document at the first line end after this many
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its fraction in 64 bits, whose multiples spread evenly


class Part(NamedTuple):
    """Of a file of `size` bytes, the documents that fall between two offsets."""

    file: str
    size: int
    start: int
    stop: int


def whole_files(files: Sequence[str]) -> list[Part]:
    sizes = (file.size if isinstance(file, HubFile) else Path(file).stat().st_size for file in files)
    return [Part(file, size, 0, size) for file, size in zip(files, sizes, strict=True)]


def portion(parts: Sequence[Part], begin: Fraction, end: Fraction) -> list[Part]:
    """What lies between two fractions of the parts, laid end to end."""
    total = sum(part.stop - part.start for part in parts)
    first, last, chosen = int(begin * total), int(end * total), []
    for part in parts:
        start, stop = part.start + max(first, 0), min(part.start + last, part.stop)
        if start < stop:
            chosen.append(part._replace(start=start, stop=stop))
        first, last = first - (part.stop - part.start), last - (part.stop - part.start)
    return chosen


def read_part(part: Part, column: str, position: int = 0) -> Iterator[tuple[int, str]]:
    """Each document from `position` on, with the position that leads back to it. Empty ones are included."""
    check_not_tokens(part.file)
    if format_of(part.file) in ("parquet", "arrow"):
        records = table_records(part.file, Fraction(part.start, part.size), Fraction(part.stop, part.size), position)
        return enumerate((text_of(record, column) for record in records), position)
    if not compression_of(part.file) and (is_plain_text(part.file) or _is_json_lines(part.file)):
        return _by_offset(part, column, position)
    return _by_count(part, column, position)


def _is_json_lines(file: str) -> bool:
    with open_text(file) as text:
        return format_of(file) == "jsonl" and not is_json_array(text.buffer)


def _by_offset(part: Part, column: str, position: int) -> Iterator[tuple[int, str]]:
    """A line belongs to the part in which it starts."""
    plain = is_plain_text(part.file)
    with open_text(part.file) as text:
        stream: Any = text.buffer
        if start := position or part.start:
            stream.seek(start - 1)
            stream.readline(MAX_RECORD_CHARS + 1)
        while (offset := stream.tell()) < part.stop:
            raw = stream.read(min(TEXT_DOCUMENT_BYTES, part.stop - offset) - 1) if plain else b""
            raw += stream.readline(MAX_RECORD_CHARS + 1)
            if not raw:
                raise UserError(f"{part.file} has become shorter since the run started.")
            if len(raw) > MAX_RECORD_CHARS:
                raise too_large(_file_and_line(part.file, offset))
            decoded = io.TextIOWrapper(io.BytesIO(raw), encoding="utf-8" if offset else "utf-8-sig").read()
            if plain:
                yield offset, decoded if decoded.strip() else ""
            elif decoded.strip():
                yield offset, _text_of_line(part.file, offset, decoded, column)


def _text_of_line(file: str, offset: int, line: str, column: str) -> str:
    try:
        return text_of(parse_line(file, line), column)
    except UserError:  # only now is the line's number worth counting
        return text_of(parse_line(_file_and_line(file, offset), line), column)


def _file_and_line(file: str, offset: int) -> str:
    with open_bytes(file) as stream:
        blocks = (stream.read(min(2**20, offset - start)) for start in range(0, offset, 2**20))
        line = 1 + sum(block.count(b"\n") for block in blocks)
    return f"{file}:{line}"


def _by_count(part: Part, column: str, position: int) -> Iterator[tuple[int, str]]:
    """A file that cannot be entered in the middle is read from its start, and its documents are dealt out."""
    plain = is_plain_text(part.file)
    items: Iterator[Any] = _text_documents(part.file) if plain else file_records(part.file)
    for index, item in itertools.islice(enumerate(items), position, None):
        dealt_offset = ((index * GOLDEN_RATIO % 2**64) * part.size) >> 64
        if part.start <= dealt_offset < part.stop:
            yield index, item if isinstance(item, str) else text_of(item, column)


def _text_documents(file: str) -> Iterator[str]:
    with open_text(file) as text:
        while document := text.read(TEXT_DOCUMENT_BYTES - 1) + text.readline(MAX_RECORD_CHARS):
            if len(document) > MAX_RECORD_CHARS:
                raise too_large(file)
            yield document if document.strip() else ""
