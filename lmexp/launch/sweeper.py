"""What every sweep does with its jobs: count them, check each before any starts, and hand them to Hydra."""

import math
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

import psutil
from omegaconf import DictConfig, OmegaConf

from lmexp import signals
from lmexp.config.composition import Composer, Config
from lmexp.config.hydra_compat import IntervalSweep, Override, RangeSweep, grid_of
from lmexp.config.keys import changed_values, flatten
from lmexp.errors import UserError
from lmexp.launch.jobs import local_setup
from lmexp.launch.rendezvous import Solo
from lmexp.launch.restarts import default_folder
from lmexp.launch.session import meet, session
from lmexp.launch.submitit import submitted_setup
from lmexp.launch.sweep import Sweep
from lmexp.run import Run
from lmexp.run.opening import check_against
from lmexp.run.setup import Setup
from lmexp.store import RunFolder, is_run
from lmexp.store.outputs import answers_files
from lmexp.store.secrets import redact_config

SAVE_WAIT_SECONDS = 600
MOST_JOBS = 10_000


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
        self.measured[self.jobs.label(job)] = run.config, run.fingerprints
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
