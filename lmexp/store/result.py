"""A run as Python code sees it."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lmexp.contracts import Metrics
from lmexp.store.folder import RunFolder
from lmexp.store.metrics import Records


@dataclass(frozen=True)
class RunResult:
    path: Path
    status: str  # finished, stopped, diverged, failed; running; or crashed, for one that was killed
    step: int
    last_metrics: Metrics = field(repr=False)
    had_ended: bool = field(default=False, repr=False, compare=False)  # before the call, which so trained nothing

    @classmethod
    def of(cls, outcome: dict[str, Any]) -> "RunResult":
        status, step, metrics = outcome["status"], outcome["step"], outcome["metrics"]
        return cls(Path(outcome["folder"]), status, step, metrics, outcome.get("had_ended", False))

    @classmethod
    def read(cls, folder: RunFolder) -> "RunResult":
        last = folder.last_metrics(finished=False)
        result = folder.result or {"status": folder.status, "step": last.get("step", 0), "metrics": last}
        return cls.of(result | {"folder": folder.path.absolute()})

    def __fspath__(self) -> str:
        """So that it can be given wherever a run's path is."""
        return str(self.path)

    @cached_property
    def config(self) -> dict[str, Any]:
        return RunFolder(self.path).config

    @cached_property
    def metrics(self) -> list[Metrics]:
        """The records of `metrics.jsonl`, up to `step`."""
        return list(Records(RunFolder(self.path).metrics_path, self.step))

    @property
    def parameters(self) -> dict[str, int] | None:
        """The counts `total`, `trainable` and `non_embedding`. A run of the first release has none."""
        return RunFolder(self.path).provenance.get("parameters")

    @property
    def flops(self) -> float | None:
        """Of training so far, a fork's parent's share included."""
        return RunFolder(self.path).flops(self.metrics[-1]["tokens"] if self.metrics else 0)
