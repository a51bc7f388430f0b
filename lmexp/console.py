"""Lines for the user. They are printed as they are, since paths and samples may look like markup."""

import sys


def say(text: str = "") -> None:
    print(text, flush=True)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


def abbreviate(count: float) -> str:
    """1234567 as 1.23M."""
    for unit in ("", "k", "M", "B"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}T"
