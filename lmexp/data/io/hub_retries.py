"""Ask the hub again when it is busy or down, after as long as it says."""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from lmexp import signals
from lmexp.console import warn
from lmexp.errors import RunError

RETRIES = 10
PATIENCE_SECONDS = 15 * 60  # the other ranks wait meanwhile, so this is well under their timeout
LONGEST_BACKOFF_SECONDS = 60
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

T = TypeVar("T")


class Busy(Exception):
    """A failure that may pass. `until` is the time that the hub named, if it named one."""

    def __init__(self, cause: str, until: float | None = None) -> None:
        super().__init__(cause)
        self.until = until


def busy_response(response: Any) -> Busy | None:
    if response.status_code not in TRANSIENT_STATUSES:
        return None
    return Busy(f"HTTP {response.status_code}", time_asked_for(response.headers, time.time()))


def time_asked_for(headers: Mapping[str, str], now: float) -> float | None:
    """The latest of Retry-After, in seconds or as a date, and the reset of each spent quota in RateLimit."""
    after = headers.get("retry-after", "").strip()
    times = [now + int(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))]
    if after.isdecimal():
        times.append(now + int(after))
    elif date := parsedate_tz(after):
        times.append(mktime_tz(date))
    return max(times, default=None)


def patiently(what: str, attempt: Callable[[], T]) -> T:
    """`attempt()`, repeated while it raises `Busy` or loses its connection. A request to stop ends the wait."""
    deadline = time.time() + PATIENCE_SECONDS
    for retry in itertools.count():
        try:
            return attempt()
        except Exception as error:
            if not (busy := next(filter(None, map(_as_busy, _causes(error))), None)):
                raise
        until = busy.until or time.time() + min(2**retry, LONGEST_BACKOFF_SECONDS)
        if retry == RETRIES or until > deadline:
            break
        if (seconds := until - time.time()) > 0:
            warn(f"The hub did not serve {what} ({busy}). Asking again in {seconds:.0f} s.")
        while not signals.received and (seconds := until - time.time()) > 0:
            time.sleep(min(seconds, 0.2))
        if signals.received:
            break
    raise RunError(f"The hub does not serve {what} ({busy}). Try later. With HF_TOKEN set, its rate limits are higher.")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _as_busy(error: BaseException) -> Busy | None:
    if isinstance(error, Busy):
        return error
    # By name, since huggingface_hub uses httpx or httpx2, depending on its version.
    if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
        return Busy(type(error).__name__)
    return None
