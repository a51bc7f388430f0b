"""Skip a few malformed rows, and count them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lmexp.console import warn
from lmexp.errors import UserError

ROWS_NAMED = 10  # and after those, every tenfold


@dataclass
class BadRows:
    """Of one reader in one pass."""

    limit: int = 0
    count: int = 0
    quiet: bool = False

    def skip(self, error: UserError) -> None:
        if self.count >= self.limit:
            raise UserError(
                f"{error}\nMend the row, or set data.max_bad_rows above {self.limit} to skip it. "
                "A run that has begun can resume only by skipping it, since a mended file is other data."
            ) from None
        self.count += 1
        if not self.quiet and (self.count <= ROWS_NAMED or str(self.count).rstrip("0") == "1"):
            warn(f"Skipped bad row {self.count:,} of the {self.limit:,} that its reader may skip: {error}")


def within(limit: int) -> Callable[[dict[str, Any]], bool]:
    """Whether a cache entry's summary suits a run that may skip only so many."""
    return lambda summary: summary.get("bad_rows", 0) <= limit
