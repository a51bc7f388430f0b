"""A sweep's jobs: count them, check each before any starts, and give each its folder, its devices and its score."""

import math
import re
import signal
import tempfile
import time
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import psutil
import xxhash
from filelock import FileLock, Timeout
from omegaconf import DictConfig, OmegaConf

from lmexp import signals
from lmexp.config import Config
from lmexp.config.composition import Composer, choices_of, finish_composed, overrides_of
from lmexp.config.hydra_compat import HydraConfig, IntervalSweep, Override, RangeSweep, grid_of
from lmexp.config.keys import changed_values, flatten, is_layout, key_of, suggestion
from lmexp.config.setup import Setup, resolve_setup
from lmexp.console import say, warn
from lmexp.errors import UserError
from lmexp.imports import texts
from lmexp.launch.jobs import check_devices, default_folder, local_setup, train
from lmexp.launch.session import Solo, is_leader, meet, session
from lmexp.run import Run
from lmexp.run.opening import Origin, as_parent, changes_from, check_against, experiment_hash
from lmexp.store import Checkpoint, RunFolder, is_run
from lmexp.store.outputs import answers_files
from lmexp.store.secrets import redact, redact_config

NAME_LIMIT_BYTES = 120
DEFAULT_METRIC = "val/loss"
SAVE_WAIT_SECONDS = 600
MOST_JOBS = 10_000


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


class Sweeper:
    """A job is its list of overrides."""

    def __init__(self, composer: Composer, composed: DictConfig, jobs: Sweep, first_job: list[str]) -> None:
        self.composer, self.launcher, self.jobs = composer, composed.hydra.launcher, jobs
        self.has_launched = False
        self.measured: dict[str, tuple[Config, dict[str, str]]] = {}  # each checked job's config and fingerprints
        self.answers: dict[str, Path] = {}  # the job that writes each answers file
        with self.refusal_of(first_job):
            hardware = self._setup_of(first_job).hardware
        self.launchers = meet(hardware) if self.launcher._target_.endswith("BasicLauncher") else Solo()

    def run_of(self, job: list[str]) -> Run:
        with self.refusal_of(job):
            setup = self._setup_of(job)
            return Run(setup.config, processes=setup.processes)

    def check(self, job: list[str]) -> Path:
        """The job's folder."""
        run = self.run_of(job)
        with self.refusal_of(job):
            folder = self.jobs.folder_of(run, job)
            check_against(run, RunFolder(folder))
            for key, file in answers_files(run.config).items():
                if self.answers.setdefault(file, folder) != folder:
                    raise UserError(f"Another job also writes {file}: put what is swept in {key}, as in ${{seed}}.")
        self.measured[self.jobs.label(job)] = run.config, run.measured
        return folder

    @contextmanager
    def launching(self) -> Iterator[None]:
        jobs, self.has_launched = self.jobs, True
        if jobs.side_by_side:
            signals.handle(_stop_jobs_side_by_side)
        with ExitStack() as stack:
            if not self.launchers.leads:  # what Hydra writes would take the place of the leader's
                jobs.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lmexp-")))
            stack.callback((jobs.folder / "multirun.yaml").unlink, missing_ok=True)
            yield

    def _setup_of(self, job: list[str]) -> Setup:
        composed = self.composer.with_hydra(job)
        config = self.jobs.job_config(self.composer.resolve(composed))
        if "submitit" in self.launcher._target_:
            typed = OmegaConf.to_container(OmegaConf.masked_copy(composed, list(config.keys() & composed.keys())))
            if keys := changed_values(flatten(cast(Config, typed)), flatten(redact_config(typed))):
                key = next(iter(keys))
                raise UserError(
                    f"submitit stores each job's config, and {key} is a secret: use '{key}=${{oc.env:NAME}}'."
                )
            return submitted_setup(config, self.launcher)
        with session(config["hw"]):
            return local_setup(config)

    @contextmanager
    def refusal_of(self, job: list[str]) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            comfort = "" if self.has_launched else "\nNo job has started."
            raise UserError(f"In the job {self.jobs.label(job)}: {error}{comfort}") from None


def runs_side_by_side(composed: DictConfig) -> bool:
    return "joblib" in composed.hydra.launcher._target_


def sweep_folder(run_dir: object, prefix: str = "sweep_") -> Path:
    folder = Path(str(run_dir or default_folder(prefix))).expanduser().absolute()
    if is_run(folder) or folder.is_file():
        raise UserError(f"run.dir={folder} is a single run or a file: give the sweep a folder of its own.")
    return folder


def counted_grid(overrides: list[Override]) -> list[list[str]]:
    """Counted before it is listed."""
    count = math.prod(_length(each) for each in overrides if each.is_sweep_override())
    if not 0 < count <= MOST_JOBS:
        advice = "narrow the grid, or search it with hydra/sweeper=optuna" if count else "check its ranges"
        raise UserError(f"This sweep has {count:,.0f} jobs, and a grid may have 1 to {MOST_JOBS:,}: {advice}.")
    return grid_of(overrides)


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


def submitted_setup(config: Config, launcher: Mapping[str, Any]) -> Setup:
    """With the ranks that the job will have. The node that submits it need not have their devices."""
    nodes, tasks, setup = launcher["nodes"], launcher["tasks_per_node"], resolve_setup(config)
    if tasks > 1:
        check_devices(setup.hardware, tasks)
        return resolve_setup(config, nodes * tasks)
    wants_gpus = config["hw"]["_target_"] != "lmexp.hardware.Cpu"
    devices = setup.hardware.devices or (_gpus_per_node(launcher) if wants_gpus else None)
    if nodes == 1 and (not devices or setup.layout.data_parallel == "never"):
        return setup
    return resolve_setup(config, nodes * (devices or 1))


def _gpus_per_node(launcher: Mapping[str, Any]) -> int | None:
    in_gres = re.search(r"gpu(?::[^:,]+)?:(\d+)", launcher.get("gres") or "")
    return launcher.get("gpus_per_node") or launcher.get("gpus_per_task") or (int(in_gres[1]) if in_gres else None)


def _parent_of(config: Config) -> dict[str, Any] | None:
    checkpoint = Checkpoint(Path(config["fork_from"]).absolute()) if config["fork_from"] else None
    if not (checkpoint and checkpoint.path.name.startswith("step_") and is_run(checkpoint.run_path)):
        return None
    return as_parent(RunFolder(checkpoint.run_path), checkpoint.step)


def _fewest_processes(config: Config) -> int:
    return resolve_setup(config | {"hw": {"_target_": "lmexp.hardware.Cpu"}}).processes


def _length(axis: Override) -> float:
    values = axis.value()
    if isinstance(values, IntervalSweep):
        raise UserError(f"{axis.input_line} is no grid: list the values, or add hydra/sweeper=optuna.")
    if not isinstance(values, RangeSweep):
        return len(list(axis.sweep_string_iterator()))
    assert values.start is not None and values.stop is not None
    with suppress(ZeroDivisionError, OverflowError, ValueError):
        return float(max(0, math.ceil((values.stop - values.start) / values.step)))
    return math.inf


def _stop_jobs_side_by_side(number: int, frame: object) -> None:
    """joblib kills its processes as soon as we exit, so let the workers under them save first."""
    signals.handle(signals.note)
    signal.signal(signal.SIGINT, signals.exit_forced)
    children = psutil.Process().children()
    workers = [worker for child in children for worker in child.children()]
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    psutil.wait_procs(workers, SAVE_WAIT_SECONDS)
    signals.exit_stopped()
