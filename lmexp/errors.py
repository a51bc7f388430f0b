"""Failures that are explained in a message, with no traceback."""


class UserError(Exception):
    """Bad config or input (exit 2). The message names the cause, and the override or `file:line` to fix."""


class RunError(Exception):
    """A sound run could not go on, as when a disk fills (exit 1)."""
