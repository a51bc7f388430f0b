"""One writer for each run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lmexp.errors import UserError

LOCK = ".lock"


@contextmanager
def writer_lock(folder: Path) -> Iterator[None]:
    """The system releases it when its holder dies, so there is no such thing as a stale one."""
    lock = FileLock(folder / LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is writing to {folder}: stop it, or choose another run.dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to run.dir={folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
