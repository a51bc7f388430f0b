"""One job of a sweep: its folder, its devices, and the number that it returns."""

import math
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout
from omegaconf import DictConfig

from lmexp.config import Config
from lmexp.config.composition import choices_of, finish_composed, overrides_of, suggestion
from lmexp.config.hydra_compat import HydraConfig
from lmexp.config.keys import is_layout, key_of
from lmexp.console import say, warn
from lmexp.errors import UserError
from lmexp.imports import texts
from lmexp.launch.jobs import local_setup, train
from lmexp.launch.session import is_leader
from lmexp.run import Run
from lmexp.run.opening import Origin, as_parent, changes_from, experiment_hash
from lmexp.run.setup import resolve_setup
from lmexp.store import Checkpoint, RunFolder, is_run
from lmexp.store.secrets import redact

NAME_LIMIT_BYTES = 120
DEFAULT_METRIC = "val/loss"


@dataclass
class Sweep:
    """Hydra calls it for each job, perhaps in another process or on another node."""

    folder: Path
    swept_keys: list[str]
    config_dirs: list[str]
    side_by_side: bool  # jobs share this node's devices
    searches: bool  # the sweeper steers by what jobs return
    worst: float = math.inf  # what a job without a score returns
    group: str | None = None  # under which trackers list the jobs; by default the folder's name
    fresh_workers: bool = True  # or else a job of one process trains in this one, and raises its errors here
    code: dict[Path, bytes] = field(default_factory=lambda: texts)  # the user's files as the sweep found them

    def __call__(self, job: DictConfig) -> float:
        (self.folder / "multirun.yaml").unlink(missing_ok=True)  # Hydra's copy of the config, secrets and all
        texts.update(self.code)
        hydra = HydraConfig.get()
        overrides = [each for each in overrides_of(hydra) if key_of(each) != "run.dir"]
        config = self.job_config(finish_composed(job, overrides, self.config_dirs))
        label = self.label(overrides)
        if is_leader():
            say(f"\nJob {hydra.job.num + 1}: {label}")
        origin = Origin(overrides, choices_of(hydra), self.group or self.folder.name, _parent_of(config))
        with self._own_devices(config):
            choose = partial(self.folder_of, overrides=overrides)
            outcome = train(config, origin, fresh_workers=self.fresh_workers, choose_folder=choose)
        if outcome["status"] in ("failed", "diverged"):
            if is_leader():
                warn(redact(f"The job {label} {outcome['status']}. {outcome.get('error', '')}".rstrip()))
            return self.worst
        metric = config["run"]["metric"] or RunFolder(outcome["folder"]).config["run"]["metric"]
        metrics = outcome["metrics"]
        if metric not in metrics and (self.searches or config["run"]["metric"] not in (None, DEFAULT_METRIC)):
            raise UserError(f"The job has no run.metric={metric}.{suggestion(metric, list(metrics))}")
        score = metrics.get(metric)
        return self.worst if score is None or not math.isfinite(score) else score

    def job_config(self, config: Config) -> Config:
        config["run"]["dir"] = None
        if self.side_by_side:
            config["hw"]["devices"] = config["hw"]["devices"] or _fewest_processes(config)
        return config

    def label(self, overrides: Sequence[str]) -> str:
        return ",".join(f"{key}={value}" for key, value in self._swept_values(overrides).items()) or "job"

    def folder_of(self, run: Run, overrides: Sequence[str]) -> Path:
        """The folder that already holds this job, under whatever grid made it, or else a new one."""
        run.check()
        experiment, wanted = experiment_hash(run), self._swept_values(overrides)
        for folder in map(RunFolder, sorted(filter(is_run, self.folder.glob("*")))):
            theirs = self._swept_values(folder.provenance["overrides"])
            if any(theirs.get(key, None if is_layout(key) else value) != value for key, value in wanted.items()):
                continue
            # The hash changes when a key is added, so the configs have the last word.
            if folder.provenance["experiment"] == experiment or (folder.started and not changes_from(folder, run)):
                return folder.path
        name = ",".join(f"{key.replace('/', '.')}={value}" for key, value in wanted.items()) or "job"
        name = urllib.parse.quote(name, safe="=,+")
        if len(name) > NAME_LIMIT_BYTES or is_run(self.folder / name):
            name = f"{name[:NAME_LIMIT_BYTES]}_{xxhash.xxh32_hexdigest((name + experiment).encode())}"
        return self.folder / name

    def _swept_values(self, overrides: Sequence[str]) -> dict[str, str]:
        values = {key_of(each): each.partition("=")[2].strip("'") for each in redact(list(overrides))}
        return {key: values[key] for key in self.swept_keys if key in values}

    @contextmanager
    def _own_devices(self, config: Config) -> Iterator[None]:
        """Wait for accelerators that no other job of the sweep is using."""
        unpinned = config | {"hw": config["hw"] | {"device_ids": None}}
        present = local_setup(unpinned).hardware.device_count() if self.side_by_side else None
        if present is None:  # one job at a time, or a CPU
            yield
            return
        with claim_devices(self.folder, config["hw"]["device_ids"] or range(present), config["hw"]["devices"]) as ids:
            config["hw"]["device_ids"] = ids
            yield


def _parent_of(config: Config) -> dict[str, Any] | None:
    checkpoint = Checkpoint(Path(config["fork_from"]).absolute()) if config["fork_from"] else None
    if not (checkpoint and checkpoint.path.name.startswith("step_") and is_run(checkpoint.run_path)):
        return None
    return as_parent(RunFolder(checkpoint.run_path), checkpoint.step)


def _fewest_processes(config: Config) -> int:
    return resolve_setup(config | {"hw": {"_target_": "lmexp.hardware.Cpu"}}).processes


@contextmanager
def claim_devices(folder: Path, pool: Sequence[int], count: int) -> Iterator[list[int]]:
    """All of them or none, so that two jobs never each hold a part of what both need."""
    if count > len(pool):
        raise UserError(f"A job needs {count} devices, and the sweep has {len(pool)}: lower hw.devices.")
    while True:
        with ExitStack() as locks:
            claimed: list[int] = []
            with FileLock(folder / ".devices.lock"):
                for index in pool:
                    with suppress(Timeout):
                        if len(claimed) < count:
                            locks.enter_context(FileLock(folder / f".device_{index}.lock", blocking=False))
                            claimed.append(index)
                if len(claimed) < count:
                    locks.close()
            if len(claimed) == count:
                yield claimed
                return
        time.sleep(0.5)
