"""An entrant's side of a race: after each piece of work it reports, and then waits for its next turn."""

import os
from functools import cache
from multiprocessing.connection import Client, Connection
from typing import Any

WARM_UP_TURNS = 4  # which compile and fill the allocator, and are not timed


@cache
def _referee() -> Connection:
    return Client(os.environ["BENCH_REFEREE"])


def report(record: dict[str, Any]) -> None:
    if os.environ.get("RANK", "0") == "0":  # the others wait for this one in their next collective
        _referee().send(record)
        _referee().recv()


class Logger:
    """Enters the real lmexp command."""

    def start(self, run: Any) -> None:
        pass

    def log(self, record: dict[str, Any]) -> None:
        report(record)

    def finish(self, status: str) -> None:
        pass
