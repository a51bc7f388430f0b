"""Requests to stop. They end the program at once, except where there is something to save first."""

import _thread
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from lmexp.guest import is_guest

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
EXIT_STOPPED = 143
EXIT_FORCED = 130
ECHO_SECONDS = 0.1  # a wrapper such as `timeout` repeats the terminal's Ctrl-C within this time
SHOW_CURSOR = "\x1b[?25h"

received: set[signal.Signals] = set()
before_forced_exit: list[Callable[[], None]] = []
_forced = threading.Event()


def exit_stopped(*_: object) -> NoReturn:
    raise SystemExit(EXIT_STOPPED)


def exit_forced(*_: object) -> NoReturn:
    raise SystemExit(EXIT_FORCED)


def handle(handler: Callable[..., object]) -> None:
    for number in _obeyed():
        signal.signal(number, handler)


def note(number: int, frame: object = None) -> None:
    if _forced.is_set():
        _forced.clear()
        raise KeyboardInterrupt
    received.add(signal.Signals(number))


@contextmanager
def deferred() -> Iterator[None]:
    """Only note signals in `received`, and pass them to their own handlers at the end. Ctrl-C twice exits at once."""
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    # submitit requeues a job from its SIGUSR2 handler, which therefore goes first, but after the save.
    requeue = [signal.SIGUSR2] if callable(signal.getsignal(signal.SIGUSR2)) else []
    previous = {number: signal.signal(number, note) for number in (*requeue, *_obeyed())}
    try:
        with _second_interrupt_exits():
            yield
    finally:
        for number, own_handler in previous.items():
            signal.signal(number, own_handler)
        noted = received.copy()
        received.clear()
    for number, own_handler in previous.items():
        if number in noted and callable(own_handler):
            own_handler(number, None)


def _obeyed() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]


@contextmanager
def _second_interrupt_exits() -> Iterator[None]:
    """From a thread, because Python's handlers do not run while torch waits for another rank."""

    def listen() -> None:
        first_at = math.inf
        while number := wakeups.recv(1):
            if number[0] != signal.SIGINT:
                continue
            if first_at == math.inf:
                first_at = time.monotonic()
                _tell_terminal("Saving. Press Ctrl-C again to quit without saving.")
            elif time.monotonic() - first_at > ECHO_SECONDS:
                for action in before_forced_exit:
                    action()
                _tell_terminal(f"{SHOW_CURSOR}Quit. The same command continues from the last whole checkpoint.")
                if not is_guest():
                    os._exit(EXIT_FORCED)
                _forced.set()  # a notebook's kernel must live on
                _thread.interrupt_main()
                return

    wakeups, sender = socket.socketpair()
    with wakeups, sender:
        sender.setblocking(False)
        previous = signal.set_wakeup_fd(sender.fileno())
        thread = threading.Thread(target=listen, daemon=True)
        thread.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            sender.shutdown(socket.SHUT_WR)
            thread.join()


def _tell_terminal(text: str) -> None:
    """Past Python's stream, whose lock a stuck thread may hold."""
    with suppress(OSError):
        if os.isatty(2):
            os.write(2, f"\n{text}\n".encode())
