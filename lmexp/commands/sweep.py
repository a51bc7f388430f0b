"""`lmexp -m`: check every job, let Hydra run them, and compare the results."""

import math
import shlex
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from omegaconf import DictConfig

from lmexp import signals
from lmexp.config.composition import Composer, overrides_of
from lmexp.config.hydra_compat import IntervalSweep, Override, RangeSweep, grid_of
from lmexp.config.keys import key_of
from lmexp.config.overrides import parse, quote
from lmexp.console import say
from lmexp.errors import RunError, UserError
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

SAVE_WAIT_SECONDS = 600
MOST_JOBS = 10_000


def sweep(typed: list[str], composer: Composer, composed: DictConfig) -> None:
    hydra = composed.hydra
    given = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    overrides = parse([*given, *overrides_of(hydra)])
    swept = list(dict.fromkeys(key_of(each.get_key_element()) for each in overrides if each.is_sweep_override()))
    if "run.dir" in swept:
        raise UserError("Under -m, run.dir is the one folder that holds all the jobs: give a single value.")
    maximises = "maximize" in str(hydra.sweeper.get("direction"))
    side_by_side = "joblib" in hydra.launcher._target_
    is_grid = hydra.sweeper._target_.endswith("BasicSweeper")
    worst = -math.inf if maximises else math.inf
    jobs = Sweep(Path(), swept, composer.config_dirs, side_by_side, searches=not is_grid, worst=worst)
    grid = _grid(overrides) if is_grid else _samples(overrides)

    def setup_of(job: list[str]) -> Setup:
        config = jobs.job_config(composer.resolve(composer.with_hydra(job)))
        if "submitit" in hydra.launcher._target_:
            return submitted_setup(config, hydra.launcher)
        with session(config["hw"]):
            return local_setup(config)

    def check_jobs() -> list[Path]:
        jobs.folder = _sweep_folder(composed.run.dir)
        folders = []
        for job in grid:
            with _refusal_of(jobs.label(job)):
                setup = setup_of(job)
                run = Run(setup.config, processes=setup.processes)
                folders.append(jobs.folder_of(run, job))
                check_against(run, RunFolder(folders[-1]))
        return folders

    with _refusal_of(jobs.label(grid[0])):
        hardware = setup_of(grid[0]).hardware
    launchers = meet(hardware) if hydra.launcher._target_.endswith("BasicLauncher") else Solo()
    folders = launchers.on_leader(check_jobs)
    if side_by_side:
        signals.handle(_stop_jobs_side_by_side)
    with ExitStack() as stack:
        if not launchers.leads:  # what Hydra writes would take the place of the leader's
            jobs.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lmexp-")))
        stack.callback((jobs.folder / "multirun.yaml").unlink, missing_ok=True)
        composer.multirun(jobs, [*typed, f"hydra.sweep.dir={quote(jobs.folder)}"])
    if launchers.leads:
        folders = folders if is_grid else sorted(filter(is_run, jobs.folder.iterdir()))
        _conclude(jobs.folder, folders, composed.run.metric)


def _sweep_folder(run_dir: object) -> Path:
    folder = Path(str(run_dir or default_folder("sweep_"))).expanduser().absolute()
    if is_run(folder) or folder.is_file():
        raise UserError(f"run.dir={folder} is a single run or a file: give the sweep a folder of its own.")
    return folder


def _grid(overrides: list[Override]) -> list[list[str]]:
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


def _samples(overrides: list[Override]) -> list[list[str]]:
    """A search picks its own points, so check each choice, and the start of each interval or range, once."""

    def values(override: Override) -> list[str]:
        if isinstance(span := override.value(), IntervalSweep | RangeSweep):
            return [str(span.start)]
        return list(override.sweep_string_iterator())

    fixed = [str(each.input_line) for each in overrides if not each.is_sweep_override()]
    axes = {each.get_key_element(): values(each) for each in overrides if each.is_sweep_override()}
    count = max(map(len, axes.values()), default=1)
    return [[*fixed, *(f"{key}={axis[i % len(axis)]}" for key, axis in axes.items())] for i in range(count)]


@contextmanager
def _refusal_of(label: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the job {label}: {error}\nNo job has started.") from None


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


def _conclude(folder: Path, jobs: list[Path], metric: str) -> None:
    from lmexp.compare import print_comparison

    results = {job: RunFolder(job).result or {"status": "failed", "metrics": {}} for job in jobs}
    if any(metric in result["metrics"] for result in results.values()):
        say()
        print_comparison([folder], metric)
    say(f"\nFor the curves: lmexp compare {shlex.quote(str(folder))} --html report.html")
    statuses = {job.name: result["status"] for job, result in results.items()}
    if bad := [f"{name} ({status})" for name, status in statuses.items() if status in ("failed", "diverged")]:
        raise RunError(f"{len(bad)} of {len(results)} jobs did not finish: {', '.join(bad)}. See their result.json.")
