"""The training loop. It knows nothing of layout, hardware or method."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from lmexp.contracts import Batch, Cursor, Eval, Metrics, Scorer, Strategy
from lmexp.loggers.meter import Meter
from lmexp.loggers.progress import Progress
from lmexp.parallel.votes import Interrupted, Votes
from lmexp.store.keeper import Keeper
from lmexp.sync import Replicas


@dataclass(frozen=True)
class Intervals:
    """When things happen, in steps. None is never."""

    last_step: int
    stop_at: int | None
    log: int
    evals: Mapping[str, int | None]
    save: tuple[int | None, ...]
    save_minutes: float | None
    max_skipped_steps: int

    def due(self, step: int, *intervals: int | None) -> bool:
        """Everything is also due after the last step."""
        return step == self.last_step or any(every and step % every == 0 for every in intervals)


class Diverged(Exception):
    """Raised on every rank at once."""


@dataclass
class Loop:
    strategy: Strategy
    sync: Replicas
    schedule: Callable[[int], float]
    evals: Mapping[str, Eval]
    score: Scorer
    keeper: Keeper
    meter: Meter
    votes: Votes
    log: Callable[[Metrics], None]
    after_step: Callable[[], None]
    intervals: Intervals

    def run(self, batches: Iterator[tuple[Batch, Cursor]], progress: Progress, cursor: Cursor) -> str:
        """Train on from `progress`, updating it, and return the run's status."""
        self.progress, self.cursor, self.saved_at = progress, cursor, time.monotonic()
        end = min(self.intervals.last_step, self.intervals.stop_at or math.inf)
        try:
            try:
                self.report()  # a signal may have cut the last attempt's evaluation short
                self.save()  # a fork's first checkpoint, after which it no longer needs its parent
                while progress.step < end:
                    self.step(*next(batches))
            except Interrupted:
                pass
            self.save()
            status = "finished" if progress.step == self.intervals.last_step and not progress.unlogged else "stopped"
        except Diverged:
            status = "diverged"
        self.keeper.wait()
        self.sync.close()
        self.votes.close()
        return status

    def step(self, batch: Batch, cursor: Cursor) -> None:
        progress, intervals = self.progress, self.intervals
        step = progress.step + 1
        lr_factor = self.schedule(step)
        result = self.strategy.train_step(batch, step, lr_factor)
        self.sync.after_step(step)
        self.meter.count(result, len(batch.input_ids), self.sync.bytes_sent)
        self.cursor = cursor
        self.after_step()

        vote = self.votes.cast(
            diverged=progress.skipped_in_a_row >= min(intervals.max_skipped_steps, intervals.last_step),
            save=time.monotonic() - self.saved_at > 60 * (intervals.save_minutes or math.inf),
            final=step == intervals.last_step,
        )
        if vote.diverged or intervals.due(step, intervals.log, *intervals.evals.values()):
            progress.unlogged = self.meter.record(result, lr_factor, cursor)
        if vote.diverged:
            self.log(progress.unlogged)
            raise Diverged
        self.report()
        if vote.stop:
            raise Interrupted
        if vote.save or intervals.due(step, *intervals.save):
            self.save()
        self.keeper.check()

    def report(self) -> None:
        """Run the evals that are due, and log this step's record."""
        progress, record = self.progress, dict(self.progress.unlogged)
        if not record:
            return
        due = [
            each for name, each in self.evals.items() if self.intervals.due(progress.step, self.intervals.evals[name])
        ]
        if due:
            with self.meter.paused(), self.sync.averaged():
                record |= self.meter.drift(self.sync.squared_drift())
                for each in due:
                    record |= each(self.score)
        self.log(record)
        progress.unlogged = {}
        self.keeper.note(record)
        if not math.isfinite(record.get("val/loss", 0)):
            raise Diverged

    def save(self) -> None:
        if not self.keeper.has(self.progress.step):
            with self.meter.paused():
                self.meter.gather()
                if not self.keeper.save(self.progress, self.cursor):
                    raise Diverged
            self.saved_at = time.monotonic()
