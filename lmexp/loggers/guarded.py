"""Keep a tracker's failures away from training."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lmexp.console import warn
from lmexp.contracts import Logger, Metrics, RunInfo


class Guarded:
    """Passes calls on to a logger, and turns its failures into one warning."""

    def __init__(self, logger: Logger) -> None:
        self.logger = logger
        self.started = False
        self.warned = False

    def start(self, run: RunInfo) -> None:
        with self._warning():
            self.logger.start(run)
            self.started = True

    def log(self, record: Metrics) -> None:
        if self.started:  # also after a failure, since an outage may pass
            with self._warning():
                self.logger.log(dict(record))

    def finish(self, status: str) -> None:
        if self.started:
            self.started = False
            with self._warning():
                self.logger.finish(status)

    @contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.warned:
                self.warned = True
                name = type(self.logger).__name__
                with suppress(OSError):  # the disk that failed the logger may also hold the job's output
                    warn(
                        f"The {name} logger failed ({type(error).__name__}: {error}). "
                        "Training goes on, and metrics.jsonl has every record."
                    )
