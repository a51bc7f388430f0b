"""Failures that are explained in a message, with no traceback."""

import re
import shlex
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_speaks_python = False
_FOLDERS = r"""(?: --config-dir (?:'[^']*'(?:"'"'[^']*')*|[^\s']*/\S*))+"""  # as shlex.join writes them
_IN_PYTHON = {
    r"`lmexp (resume|fork|export)`": r"lmexp.\1()",
    r"`lmexp eval( RUN RUN \.\.\.)?`": "lmexp.evaluate()",
    r"`lmexp generate`": "lmexp.load()",
    r"(?<=\. )`lmexp ": "The shell command `lmexp ",
    r"(?<!command )`lmexp ": "the shell command `lmexp ",
    r"(?<!\S)--(step|average) (\d+|N)\b": r"\1=\2",
    r"(?<!\S)--weights ema\b": "weights='ema'",
    r"(?<!\S)--adapter\b": "adapter=True",
    r"(?<!\S)--config-dir(?![\w=-])": "config_dir",
    r"(?<!\S)--(step|average|metric)(?![\w=-])": r"`\1`",
    r"add -m to sweep over them": "make a call for each",
    r"([Rr]epeat the|The same) command\b": r"\1 call",
}


class UserError(Exception):
    """Bad config or input (exit 2). The message names the cause, and the override or `file:line` to fix."""


class RunError(Exception):
    """A sound run could not go on, as when a disk fills (exit 1)."""


def explain(error: BaseException) -> tuple[int, str]:
    """The exit status and the text for a failure. Only an unforeseen one comes with its traceback."""
    if isinstance(error, UserError | RunError):
        return 2 if isinstance(error, UserError) else 1, str(error)
    return 1, "".join(traceback.format_exception(error)).rstrip()


@contextmanager
def advice_in_python(wanted: bool = True) -> Iterator[None]:
    """Messages are written for the command line. In here they name functions and arguments, not commands and flags."""
    global _speaks_python
    before, _speaks_python = _speaks_python, wanted
    try:
        yield
    except (UserError, RunError) as error:
        error.args = (for_the_caller(str(error)),)
        raise
    finally:
        _speaks_python = before


def for_the_caller(message: str) -> str:
    if not _speaks_python:
        return message
    message = re.sub(r"(?m)(?<=: )lmexp (train|resume|fork) (.*?(?: \[overrides\]|$))", _as_call, message)
    message = re.sub(_FOLDERS, lambda found: " " + _arguments(found[0]), message)
    for pattern, replacement in _IN_PYTHON.items():
        message = re.sub(pattern, replacement, message)
    return message


def _as_call(command: re.Match[str]) -> str:
    try:
        return f"lmexp.{command[1]}({_arguments(command[2])})"
    except ValueError:  # no command of ours, but a user's text
        return command[0]


def _arguments(line: str) -> str:
    words, given, steps, dirs = iter(shlex.split(line)), [], [], []
    for word in words:
        if word == "--step":
            steps.append(f"step={next(words, None)}")
        elif word.startswith("--config-dir"):
            dirs.append(word.partition("=")[2] or next(words, ""))
        else:
            given.append("*overrides" if word == "[overrides]" else repr(word))
    return ", ".join([*given, *steps, *[f"config_dir={dirs}"] * bool(dirs)])
