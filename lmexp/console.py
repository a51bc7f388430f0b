"""Lines for the user. They are printed as they are, since paths and samples may look like markup."""

import errno
import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from lmexp.errors import for_the_caller


def say(text: str = "") -> None:
    print(text, flush=True)


def warn(text: str) -> None:
    print(f"warning: {for_the_caller(text)}", file=sys.stderr, flush=True)


warn_once = cache(warn)  # a launch looks at its inputs more than once


class _ForgivingOutput(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EIO):  # the last is a terminal that hung up
                raise
            return len(data)


def open_standard_streams() -> None:
    """A closed one's number would go to the next file that is opened, and the output with it."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # it gets the lowest free number
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))


def outlive_the_reader() -> None:
    """From now on, what anything prints is dropped once nobody reads it."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__") and isinstance(stream, io.TextIOWrapper):
            stream.flush()
            output = io.BufferedWriter(_ForgivingOutput(descriptor, "w", closefd=False))
            by_line = stream.line_buffering or stream.write_through
            setattr(sys, name, io.TextIOWrapper(output, stream.encoding, stream.errors, line_buffering=by_line))


@contextmanager
def redirected(descriptor: int, target: int) -> Iterator[None]:
    """By file descriptor, so that it holds for workers too."""
    sys.stdout.flush()
    original = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, descriptor)
        os.close(original)


@contextmanager
def no_logged_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def import_quietly(name: str) -> ModuleType:
    """For torchao and what imports it: each rank would list the unrelated kernels that it cannot load."""
    with no_logged_warnings():
        return import_module(name)


def abbreviate(count: float) -> str:
    """1234567 as 1.23M."""
    for unit in ("", "k", "M", "B"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}T"


def counted(count: int, noun: str) -> str:
    """As in "1 step" and "1,000 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """A model can write escape sequences, which a terminal would obey."""
    controls = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
    return text.translate(controls)
