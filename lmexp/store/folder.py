"""One run's folder. Nothing in it depends on where it is, so it may be moved."""

import copy
import json
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from lmexp.console import warn, warn_once
from lmexp.contracts import Metrics
from lmexp.errors import UserError
from lmexp.store.checkpoint import Checkpoint, list_checkpoints
from lmexp.store.files import (
    FORMAT_VERSION,
    PARTIAL,
    check_format,
    read_yaml,
    reading,
    to_json,
    to_yaml,
    write_atomically,
    writing,
)
from lmexp.store.lock import LOCK, is_locked, writer_lock
from lmexp.store.metrics import Ranking, Records
from lmexp.store.migration import migrate
from lmexp.store.secrets import redact, redact_config

FORMAT = "lmexp run"
CONFIG_BACKUP = "config.backup.yaml"

Step = int | Literal["best"] | None
"""Which of a run's checkpoints: by its step, the best by `run.metric`, or else the latest."""


def is_run(path: str | Path) -> bool:
    return bool(read_provenance(path))


def read_provenance(path: str | Path) -> dict[str, Any]:
    """Empty unless the folder is a run's."""
    try:
        provenance = json.loads(Path(path, "provenance.json").read_bytes())
        return provenance if provenance["format"] == FORMAT else {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def find_checkpoint(path: str | Path, step: Step = None) -> Checkpoint | None:
    """The checkpoint that a run's folder, or one of its `checkpoints/step_N`, stands for; None for other paths."""
    path = Path(path).absolute()
    if is_run(path):
        return RunFolder(path).checkpoint(step)
    named = path.name.removeprefix("step_")
    if not (named.isdigit() and is_run(path.parent.parent)):
        return None
    if step not in (None, int(named)):
        raise UserError(f"{path} is not of step {step}: leave out --step, or give the run's folder.")
    return RunFolder(path.parent.parent).checkpoint(int(named))


def find_run(path: str) -> "RunFolder | None":
    """The run to which `find_checkpoint` leads."""
    return RunFolder(found.run_path) if path and (found := find_checkpoint(path)) else None


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.tokenizer_path = self.path / "tokenizer"
        self.checkpoints_path = self.path / "checkpoints"
        self.config_path = self.path / "config.yaml"
        self.result_path = self.path / "result.json"
        self.metrics_path = self.path / "metrics.jsonl"

    @property
    def started(self) -> bool:
        """A new run writes these last, after its provenance and its tokenizer."""
        return is_run(self.path) and (self.config_path.exists() or self.metrics_path.exists())

    @cached_property
    def provenance(self) -> dict[str, Any]:
        if not (provenance := read_provenance(self.path)):
            self._refuse_damaged_provenance()
            raise UserError(f"{self.path} is not a run folder: it has no provenance.json written by lmexp.")
        check_format(provenance, self.path)
        return provenance

    @property
    def config(self) -> dict[str, Any]:
        return copy.deepcopy(self._config)

    @cached_property
    def config_backup(self) -> dict[str, Any] | None:
        """What `config.yaml` was written with. The first release kept none."""
        with suppress(UserError):
            return migrate(read_yaml(self.path / CONFIG_BACKUP))
        return None

    @cached_property
    def _config(self) -> dict[str, Any]:
        """Where `config.yaml` is lost or cut short, its backup stands in."""
        check_format(self.provenance, self.path)
        original = self.config_backup
        try:
            config = migrate(read_yaml(self.config_path))
            if not _has_keys(config, original or {"run": {}}):
                raise UserError(f"{self.config_path} lacks keys that it was written with.")
            return config
        except UserError as error:
            if original is None:
                raise UserError(f"{error} Restore it from a backup, or start afresh in another run.dir.") from None
            warn_once(f"{self.config_path.absolute()} is missing or damaged, so {CONFIG_BACKUP} stands in.")
            return original

    @property
    def result(self) -> dict[str, Any] | None:
        """None while the run is going, and after a crash."""
        if not self.result_path.exists():
            return None
        with reading(self.result_path), suppress(ValueError, AttributeError, RecursionError):
            result = json.loads(self.result_path.read_bytes())
            if result.keys() >= {"status", "step", "metrics"}:
                return result
        warn_once(f"{self.result_path} is damaged. `lmexp resume` on the run writes it again.")
        return None

    @property
    def status(self) -> str:
        return (self.result or {}).get("status") or ("running" if is_locked(self.path) else "crashed")

    def flops(self, tokens: float) -> float | None:
        """Of training on the run's first `tokens`. The first release recorded none."""
        flops = self.provenance.get("flops")
        return flops and flops["offset"] + flops["per_token"] * tokens

    def metrics(self) -> list[Metrics]:
        return list(Records(self.metrics_path))

    def last_metrics(self, finished: bool, records: Iterable[Metrics] | None = None) -> Metrics:
        """What a run has to show for itself: nothing that its parent measured, nor, at its end, anything earlier."""
        last: Metrics = {}
        copied = self._copied_steps  # which refuses a folder that is no run's, even with no records
        for record in records or Records(self.metrics_path):
            if record["step"] > copied:
                last = record if finished else last | record
        return last

    def ranking(self) -> Ranking:
        """By `run.metric`. A parent's records do not count, and a resume may have changed the eval's settings."""
        metric, attempts = self.config["run"]["metric"], [self.provenance, *self.provenance["resumes"]]
        name = metric.removeprefix("ema/").partition("/")[0]
        ways = [
            (each.get("step", 0), each.get("evals", {}).get("loss" if name == "val" else name)) for each in attempts
        ]
        changes = [step for (_, before), (step, way) in pairwise(each for each in ways if each[1]) if way != before]
        return Ranking(metric, Records(self.metrics_path), sorted([self._copied_steps, *changes]))

    def own_code(self, step: int | None = None) -> dict[str, str]:
        """The checksums of the user's files, in the attempt that trained `step`; by default the latest saved."""
        if step is None:
            step = max((each.step for each in list_checkpoints(self.checkpoints_path)), default=None)
        attempts = [each for each in self.provenance["resumes"] if step is None or each["step"] < step]
        return {name: value for name, value in [self.provenance, *attempts][-1]["code"].items() if name != "lmexp"}

    def checkpoint(self, step: Step = None) -> Checkpoint:
        """The one of `step`, or else the latest. No earlier one stands in for that, since its scores would differ."""
        check_format(self.provenance, self.path)
        present = {each.step: each for each in list_checkpoints(self.checkpoints_path)}
        step = self._best_of(list(present)) if step == "best" else step
        if step is None:
            result = self.result or {}
            has_finished = result.get("status") == "finished"
            if not present and has_finished:
                raise UserError(f"{self.path} has finished, and its checkpoints are gone: use `lmexp reproduce`.")
            if not present:
                raise UserError(f"{self.path} has no intact checkpoint: train it further with `lmexp resume`.")
            step = result["step"] if has_finished else max(present)
        others = f"It has steps {list(present)}: name one with --step N, or as {self.checkpoints_path}/step_N."
        if step not in present:
            raise UserError(f"{self.path} has no checkpoint of step {step}. {others}")
        if damage := present[step].verify():
            raise UserError(f"{present[step].path} is damaged: {damage}. {others}")
        return present[step]

    def latest_checkpoint(self) -> Checkpoint | None:
        for checkpoint in reversed(list_checkpoints(self.checkpoints_path)):
            if not (damage := checkpoint.verify()):
                return checkpoint
            warn(f"Passing over {checkpoint.path}, which is damaged: {damage}.")
        return None

    def check_ours(self) -> None:
        if self.path.exists() and not is_run(self.path):
            self._refuse_damaged_provenance()
            names = [self.path.name] if self.path.is_file() else sorted(each.name for each in self.path.iterdir())
            if others := [name for name in names if name not in (LOCK, f"{PARTIAL}provenance.json")]:
                raise UserError(
                    f"run.dir={self.path} holds files that are not a run's, such as {others[0]}: "
                    "choose a new or empty folder."
                )

    def writer_lock(self) -> AbstractContextManager[None]:
        self.check_ours()
        return writer_lock(self.path)

    def write_provenance(self, provenance: dict[str, Any]) -> None:
        self.provenance = {"format": FORMAT, "format_version": FORMAT_VERSION} | redact(provenance)
        write_atomically(self.path / "provenance.json", to_json(self.provenance, indent=2))

    def write_config(self, config: dict[str, Any]) -> None:
        self._config = self.config_backup = redact_config(config)
        text = to_yaml(self._config)
        write_atomically(self.path / CONFIG_BACKUP, text)
        write_atomically(self.config_path, text)

    def write_result(self, status: str, step: int | None = None, **details: Any) -> dict[str, Any]:
        last = self.last_metrics(finished=status == "finished")
        sizes = {"parameters": self.provenance.get("parameters"), "flops": self.flops(last.get("tokens", 0))}
        result = {"status": status, "step": last.get("step", 0) if step is None else step, "metrics": last, **sizes}
        write_atomically(self.result_path, to_json(result | redact(details), indent=2))
        return result | details

    def append_metrics(self, record: Metrics) -> None:
        with writing(self.metrics_path), self.metrics_path.open("a", encoding="utf-8") as file:
            file.write(to_json(record))

    def rewind(self, step: int, records: Iterable[Metrics]) -> None:
        """Make the folder that of a run which has just reached `step`, with these metrics."""
        self.result_path.unlink(missing_ok=True)
        for checkpoint in list_checkpoints(self.checkpoints_path):
            if checkpoint.step > step:
                checkpoint.set_aside()
        write_atomically(self.metrics_path, map(to_json, records))

    @property
    def _copied_steps(self) -> int:
        """Those of a fork's parent."""
        return self.provenance.get("step") or (self.provenance.get("parent") or {}).get("step", 0)

    def _best_of(self, steps: list[int]) -> int:
        if not (best := (ranking := self.ranking()).best_of(steps)):
            raise UserError(
                f"{self.path} has no checkpoint of a step at which run.metric={ranking.metric} was measured: give "
                f"--step one of {steps}."
            )
        if (top := ranking.best_of(ranking.costs)[-1]) != best[-1]:
            warn_once(
                f"Step {best[-1]} is the best that {self.path} has saved. Step {top} scored better, and was not saved: "
                "give checkpoint.every the value of the eval's `every`."
            )
        return best[-1]

    def _refuse_damaged_provenance(self) -> None:
        file = self.path / "provenance.json"
        if self.config_path.is_file() and file.is_file():
            with reading(file):
                file.read_bytes()
            raise UserError(f"{file} is damaged: restore it, or train again with `lmexp reproduce {self.config_path}`.")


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


def _has_keys(node: Any, original: dict[str, Any]) -> bool:
    return isinstance(node, dict) and all(
        key in node and (not isinstance(value, dict) or _has_keys(node[key], value)) for key, value in original.items()
    )
