"""One row of a user's file, which knows where it came from."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from lmexp.data.limits import MAX_RECORD_CHARS
from lmexp.errors import UserError


class Record(NamedTuple):
    where: str  # file:line, or in a table file:row
    fields: dict[str, Any]

    def get(self, name: str) -> Any:
        """A field's value, in whatever letter case its name is written; None if there is no such field."""
        if name in self.fields:
            return self.fields[name]
        return next((value for key, value in self.fields.items() if same_name(key, name)), None)

    def require(self, name: str, fix: str = "") -> Any:
        """Like `get`, but the field must be there, if only as a null."""
        if name not in self.fields and not any(same_name(key, name) for key in self.fields):
            raise self.error(f"there is no column {name!r}, only: {self.columns}. {fix}".strip())
        return self.get(name)

    def check_text(self, text: str) -> None:
        """Refuse text from this record that no tokenizer could take."""
        if len(text) > MAX_RECORD_CHARS:
            raise too_large(self.where)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(f"{text[error.start]!r} is half of a UTF-16 pair, not a character.") from None

    @property
    def columns(self) -> str:
        return ", ".join(repr(key[:40]) for key in itertools.islice(self.fields, 30)) or "none"

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.where}: {cause}")


Unparsed = Callable[[], Record]
"""A row that is parsed when called. If that fails, the rows after it can still be read."""


def too_large(where: str) -> UserError:
    return UserError(f"{where}: this record is over the limit of {MAX_RECORD_CHARS // 2**20} MiB. Split it.")


def same_name(one: str, other: str) -> bool:
    return one.strip().lower() == other.strip().lower()
