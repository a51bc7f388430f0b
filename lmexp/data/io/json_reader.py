"""Parse JSON a record at a time, keeping count of the lines."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from lmexp.data.io.files import CHUNK_CHARS, brief, not_utf8
from lmexp.data.io.record import Record, Unparsed, too_large
from lmexp.data.limits import MAX_JSON_DEPTH, MAX_RECORD_CHARS
from lmexp.errors import UserError


class JsonValues:
    """The items of a JSON array, or objects that follow each other, without holding the whole file."""

    def __init__(self, file: str, text: IO[str]) -> None:
        self.file, self.text = file, text
        self.buffer, self.offset, self.line = "", 0, 1

    def __iter__(self) -> Iterator[Unparsed]:
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise _not_json(f"{self.file}:{self.line}", "expected ',' or ']'")

    def _value(self) -> Unparsed:
        where = f"{self.file}:{self.line}"
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.buffer, self.offset)
            except json.JSONDecodeError as error:
                # A fault near the buffer's end may only be a word or an escape that the next chunk completes.
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if cut_short and len(self.buffer) - self.offset > MAX_RECORD_CHARS:
                    raise too_large(where) from None
                line = self.line + self.buffer.count("\n", self.offset, error.pos)
                if not (cut_short and self._read_more()):
                    raise _not_json(f"{self.file}:{line}", error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise _too_deep(where) from None
            except ValueError as error:
                raise _not_json(where, brief(error)) from None
            else:
                text = self.buffer[self.offset : end]
                self._advance(end)
                return partial(_record, where, value, text)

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


def is_json_array(stream: Any) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?\s*\[", stream.peek(512)) is not None


def parse_line(where: str, line: str) -> Record:
    """Bytes that are not UTF-8 are expected as surrogate escapes."""
    try:
        if not line.isascii():
            line.encode()
        return _record(where, json.loads(line.strip()), line)
    except UnicodeEncodeError:
        raise not_utf8(where) from None
    except json.JSONDecodeError as error:
        raise _not_json(where, f"{error.msg.removesuffix(' at')} at column {error.colno}") from None
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError as error:
        raise _not_json(where, brief(error)) from None


def check_depth(where: str, value: Any, text: str) -> None:
    """Of the `value` that `text` spells. How deep Python can go depends on its version and on who is calling."""
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return
    level: list[Any] = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        inside = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            return
    raise _too_deep(where)


def _too_deep(where: str) -> UserError:
    return UserError(f"{where}: this JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels.")


def _not_json(where: str, cause: str) -> UserError:
    return UserError(f"{where}: this is not valid JSON: {cause}.")


def _record(where: str, value: Any, text: str) -> Record:
    check_depth(where, value, text)
    if not isinstance(value, dict):
        raise UserError(f"{where}: a record must be a JSON object with named fields, not {value!r:.40}.")
    if value and all(isinstance(each, dict) and each and all(map(str.isdigit, each)) for each in value.values()):
        raise UserError(
            f"{where}: this JSON holds whole columns, as pandas writes by default, and lmexp reads rows. "
            'Save it with to_json(path, orient="records", lines=True).'
        )
    return Record(where, value)
