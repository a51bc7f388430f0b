"""What one rank notices, such as a signal, all must act on at the same step."""

import math
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from lmexp import signals

LAG_SECONDS = 0.5


class Interrupted(Exception):
    """A request to stop, raised on every rank at once."""


class Vote(NamedTuple):
    stop: bool = False
    diverged: bool = False
    save: bool = False


class StopCoordinator:
    """`lagged` votes are held about twice a second and counted at the next, so a slow link stalls nobody."""

    def __init__(self, lagged: bool) -> None:
        self.lagged = lagged
        self.group = dist.new_group(backend="gloo") if dist.is_initialized() else None
        self.pending: tuple[torch.Tensor, dist.Work] | None = None
        self.stopping = self.diverged = False
        self.steps_since_vote, self.steps_between_votes, self.voted_at = 0, 1, time.monotonic()

    def cast(self, diverged: bool, save: bool, final: bool) -> Vote:
        """After each step. Whatever any rank asks for is carried. A `final` vote is counted at once."""
        self.diverged |= diverged
        self.steps_since_vote += 1
        lags = self.lagged and not final
        if lags and self.steps_since_vote < self.steps_between_votes:
            return Vote()
        earlier = self._count()
        own = Vote(bool(signals.received), self.diverged, save and not earlier.save)
        if self.group:
            self._send(own)
            own = Vote() if lags else self._count()
        vote = Vote(*map(any, zip(earlier, own, strict=True)))
        self.stopping |= vote.stop
        return vote

    def stop_if_asked(self) -> None:
        """Between the batches of an evaluation. It leaves a lagged vote to be counted at its own step."""
        asked = torch.tensor(int(bool(signals.received)))
        if self.group:
            dist.all_reduce(asked, group=self.group)
        if asked:
            self.stopping = True
            raise Interrupted

    def close(self) -> None:
        self._count()

    def _send(self, own: Vote) -> None:
        """The ballot also proposes when to vote next, since the ranks' clocks would not agree on a step."""
        now = time.monotonic()
        steps_per_second = self.steps_since_vote / (now - self.voted_at)
        self.steps_since_vote, self.voted_at = 0, now
        ballot = torch.tensor([*own, math.ceil(steps_per_second * LAG_SECONDS)])
        self.pending = ballot, dist.all_reduce(ballot, dist.ReduceOp.MAX, self.group, async_op=True)

    def _count(self) -> Vote:
        if not self.pending:
            return Vote()
        (ballot, work), self.pending = self.pending, None
        work.wait()
        *choices, self.steps_between_votes = ballot.tolist()
        return Vote(*map(bool, choices))
