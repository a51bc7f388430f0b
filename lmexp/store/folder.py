"""One run's folder. Nothing in it depends on where it is, so it may be moved."""

import json
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from lmexp.console import warn
from lmexp.contracts import Metrics
from lmexp.errors import UserError
from lmexp.store.checkpoint import Checkpoint, list_checkpoints
from lmexp.store.files import (
    FORMAT_VERSION,
    PARTIAL,
    check_format,
    read_yaml,
    to_json,
    to_yaml,
    write_atomically,
    writing,
)
from lmexp.store.lock import LOCK, writer_lock
from lmexp.store.migration import migrate
from lmexp.store.secrets import redact

FORMAT = "lmexp run"


def is_run(path: str | Path) -> bool:
    try:
        return json.loads(Path(path, "provenance.json").read_bytes())["format"] == FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return False


def find_checkpoint(path: str | Path, step: int | None = None) -> Checkpoint | None:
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


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.tokenizer_path = self.path / "tokenizer"
        self.checkpoints_path = self.path / "checkpoints"
        self.metrics_path = self.path / "metrics.jsonl"

    @property
    def started(self) -> bool:
        """The config is the last file that a new run writes."""
        return is_run(self.path) and (self.path / "config.yaml").exists()

    @cached_property
    def provenance(self) -> dict[str, Any]:
        if not is_run(self.path):
            raise UserError(f"{self.path} is not a run folder: it has no provenance.json written by lmexp.")
        provenance = json.loads((self.path / "provenance.json").read_bytes())
        check_format(provenance, self.path)
        return provenance

    @property
    def config(self) -> dict[str, Any]:
        check_format(self.provenance, self.path)
        return migrate(read_yaml(self.path / "config.yaml"))

    @property
    def result(self) -> dict[str, Any] | None:
        """None while the run is going, and after a crash."""
        path = self.path / "result.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def metrics(self) -> list[Metrics]:
        lines = self.metrics_path.read_bytes().split(b"\n") if self.metrics_path.exists() else []
        return [json.loads(line) for line in lines[:-1] if line.strip()]  # a crash may cut the last line short

    def checkpoint(self, step: int | None = None) -> Checkpoint:
        """The one of `step`, or the latest that is intact."""
        check_format(self.provenance, self.path)
        present = {each.step: each for each in list_checkpoints(self.checkpoints_path)}
        if step is None:
            if latest := self.latest_checkpoint():
                return latest
            raise UserError(f"{self.path} has no intact checkpoint: train it further with `lmexp resume`.")
        if step not in present:
            raise UserError(f"{self.path} has no checkpoint of step {step}. It has steps {list(present)}.")
        if damage := present[step].damage():
            raise UserError(f"{present[step].path} is damaged: {damage}. It has steps {list(present)}.")
        return present[step]

    def latest_checkpoint(self) -> Checkpoint | None:
        for checkpoint in reversed(list_checkpoints(self.checkpoints_path)):
            if not (damage := checkpoint.damage()):
                return checkpoint
            warn(f"Passing over {checkpoint.path}, which is damaged: {damage}.")
        return None

    def check_ours(self) -> None:
        if self.path.exists() and not is_run(self.path):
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
        write_atomically(self.path / "config.yaml", to_yaml(redact(config)))

    def write_result(self, status: str, step: int | None = None, **details: Any) -> dict[str, Any]:
        last = {key: value for record in self.metrics() for key, value in record.items()}
        result = {"status": status, "step": last.get("step", 0) if step is None else step, "metrics": last}
        write_atomically(self.path / "result.json", to_json(result | redact(details), indent=2))
        return result | details

    def append_metrics(self, record: Metrics) -> None:
        with writing(self.metrics_path), self.metrics_path.open("a", encoding="utf-8") as file:
            file.write(to_json(record))

    def rewind(self, step: int, records: list[Metrics]) -> None:
        """Make the folder that of a run which has just reached `step`, with these metrics."""
        (self.path / "result.json").unlink(missing_ok=True)
        for checkpoint in list_checkpoints(self.checkpoints_path):
            if checkpoint.step > step:
                checkpoint.set_aside()
        write_atomically(self.metrics_path, "".join(to_json(record) for record in records))
