"""Work that goes on in a thread for as long as a block runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def repeating(action: Callable[[], object], seconds: float, *ignored: type[Exception]) -> Iterator[None]:
    def repeat() -> None:
        while not done.wait(seconds):
            with suppress(*ignored):
                action()

    done = threading.Event()
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
