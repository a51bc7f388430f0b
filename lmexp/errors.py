"""Failures that are explained in a message, with no traceback."""

import traceback


class UserError(Exception):
    """Bad config or input (exit 2). The message names the cause, and the override or `file:line` to fix."""


class RunError(Exception):
    """A sound run could not go on, as when a disk fills (exit 1)."""


def explain(error: BaseException) -> tuple[int, str]:
    """The exit status and the text for a failure. Only an unforeseen one comes with its traceback."""
    if isinstance(error, UserError | RunError):
        return 2 if isinstance(error, UserError) else 1, str(error)
    return 1, "".join(traceback.format_exception(error)).rstrip()
