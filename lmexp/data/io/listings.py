"""What a run's first process found: hub listings and files' digests. The run carries it to its other ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Listings = dict[Any, Any]

_current: ContextVar[Listings] = ContextVar("listings")


@contextmanager
def using_listings(listings: Listings) -> Iterator[None]:
    """Data that is opened in this block looks in `listings` first, and adds to it."""
    token = _current.set(listings)
    try:
        yield
    finally:
        _current.reset(token)


def current_listings() -> Listings:
    return _current.get({})
