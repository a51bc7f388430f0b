"""Requests to stop. They end the program at once, except where there is something to save first."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
EXIT_STOPPED = 143

received: set[signal.Signals] = set()


def exit_stopped(*_: object) -> NoReturn:
    raise SystemExit(EXIT_STOPPED)


def handle(handler: Callable[..., object]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def note(number: int, frame: object = None) -> None:
    received.add(signal.Signals(number))


@contextmanager
def deferred() -> Iterator[None]:
    """Only note signals in `received`, and pass them to their own handlers at the end."""
    # submitit requeues a job from its SIGUSR2 handler, which therefore goes first, but after the save.
    requeue = [signal.SIGUSR2] if callable(signal.getsignal(signal.SIGUSR2)) else []
    previous = {number: signal.signal(number, note) for number in (*requeue, *STOP_SIGNALS)}
    try:
        yield
    finally:
        for number, own_handler in previous.items():
            signal.signal(number, own_handler)
    for number, own_handler in previous.items():
        if number in received and callable(own_handler):
            own_handler(number, None)
