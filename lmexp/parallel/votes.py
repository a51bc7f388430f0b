"""What one rank notices, such as a signal, all must act on at the same step."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from lmexp import signals


class Interrupted(Exception):
    """A request to stop, raised on every rank at once."""


class Vote(NamedTuple):
    stop: bool = False
    diverged: bool = False
    save: bool = False


class Votes:
    """A `lagged` vote is counted a step later, so that replicas on a slow link never wait for it."""

    def __init__(self, lagged: bool) -> None:
        self.lagged = lagged
        self.group = dist.new_group(backend="gloo") if dist.is_initialized() else None
        self.pending: tuple[torch.Tensor, dist.Work] | None = None
        self.stopping = False

    def cast(self, diverged: bool = False, save: bool = False, final: bool = False) -> Vote:
        """Whatever any rank asks for is carried. A `final` vote is counted at once."""
        earlier = self._count()
        own = Vote(bool(signals.received), diverged, save and not earlier.save)
        if self.group:
            ballot = torch.tensor(own, dtype=torch.int32)
            self.pending = ballot, dist.all_reduce(ballot, group=self.group, async_op=True)
            own = Vote() if self.lagged and not final else self._count()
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

    def _count(self) -> Vote:
        if not self.pending:
            return Vote()
        (ballot, work), self.pending = self.pending, None
        work.wait()
        return Vote(*map(bool, ballot.tolist()))
