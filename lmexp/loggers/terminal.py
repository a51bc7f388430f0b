"""A progress bar on a terminal; plain lines in a log file or a notebook."""

import sys
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from lmexp.console import abbreviate
from lmexp.contracts import Metrics, RunInfo

SECONDS_BETWEEN_LINES = 10
TRAINING_KEYS = ("step", "epoch", "rows", "tokens", "targets", "train/", "perf/", "sync/")


def format_scores(record: Metrics) -> str:
    """What the evals put into a record."""
    scores = {key: value for key, value in record.items() if not key.startswith(TRAINING_KEYS)}
    return "  ".join(f"{key} {value:.5g}" for key, value in scores.items() if value is not None)


class Terminal:
    def __init__(self, last_step: int) -> None:
        self.last_step = last_step
        forced: dict[str, Any] = {"force_jupyter": False, "force_terminal": sys.stderr.isatty()}
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, **forced)
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
        self.bar = Progress(
            *columns,
            console=self.console,
            disable=not self.console.is_terminal,
            redirect_stdout=False,  # which would break `breakpoint()`
            auto_refresh=False,  # as would a thread that keeps drawing
        )
        self.shown_at = time.monotonic()

    def start(self, run: RunInfo) -> None:
        self.task = self.bar.add_task("", total=self.last_step, completed=run.step)
        self.bar.start()

    def log(self, record: Metrics) -> None:
        step, scores = int(record["step"]), format_scores(record)
        state = f"loss {record['train/loss']:.4f}  {abbreviate(record['perf/tokens_per_second'])} tokens/s"
        self.bar.update(self.task, completed=step, description=state)
        wait_seconds = SECONDS_BETWEEN_LINES if self.bar.disable else 0.2
        overdue = time.monotonic() - self.shown_at > wait_seconds
        if scores or (overdue and self.bar.disable):
            self.console.print(f"step {step}/{self.last_step}  {state}  {scores}".rstrip())
        if overdue:
            self.bar.refresh()
            self.shown_at = time.monotonic()

    def finish(self, status: str) -> None:
        self.bar.stop()
