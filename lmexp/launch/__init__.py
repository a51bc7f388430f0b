"""Carry out a run: in this process, in workers of our own, or as one rank of someone else's launch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lmexp.launch.jobs import evaluate, replay, train

__all__ = ["evaluate", "replay", "train"]


def __getattr__(name: str) -> Any:
    """So that --help, and a config that is refused at once, do not wait for all of `run` and `data` to load."""
    if name not in __all__:
        raise AttributeError(f"module 'lmexp.launch' has no attribute {name!r}")
    return vars(import_module("lmexp.launch.jobs"))[name]
