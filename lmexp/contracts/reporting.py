"""Evals and loggers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from lmexp.contracts.data import Row
from lmexp.contracts.training import TokenObjective

if TYPE_CHECKING:
    import numpy as np

Metrics = dict[str, Any]
"""Numbers by name. A monitor may also log text."""


class Scorer(Protocol):
    def __call__(self, rows: Sequence[Row], objective: TokenObjective | None = None) -> np.ndarray:
        """Each row's summed loss as float64: in nats, or that of `objective`.

        Every rank passes all the rows and gets all the scores.
        """


class Eval(Protocol):
    """An entry under `eval`. Its constructor opens its inputs, so that bad ones fail before step one.

    If its call names an argument `generate`, that is given a `Generator`.
    """

    def __call__(self, score: Scorer) -> Metrics: ...


class RunInfo(NamedTuple):
    """What a logger is told of its run."""

    id: str  # stays the same after a resume or a move
    name: str
    group: str | None  # the sweep
    folder: Path
    config: dict[str, Any]
    step: int  # training continues after this step; a crashed attempt may have logged later ones
    rewinds: int = 0  # how often the run has gone back to a checkpoint after a crash
    records: Iterable[Metrics] = ()  # those of `metrics.jsonl` up to `step`


class Logger(Protocol):
    """An entry under `logger`. Only rank 0 calls it."""

    def start(self, run: RunInfo) -> None: ...

    def log(self, record: Metrics) -> None:
        """One line of `metrics.jsonl`."""

    def finish(self, status: str) -> None:
        """`status` is that of `result.json`."""
