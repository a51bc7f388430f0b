"""Experiment trackers. The console and `metrics.jsonl` need none of them."""

from lmexp.loggers.guarded import Guarded

__all__ = ["Guarded"]
