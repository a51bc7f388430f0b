"""One training run, evaluation or replay, from its config to its outcome."""

import importlib.util
import os
import pickle
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from lmexp import signals
from lmexp.config import Config
from lmexp.config.setup import Setup, inherit_choices, resolve_setup
from lmexp.console import say
from lmexp.contracts import Metrics
from lmexp.errors import UserError, explain, for_the_caller
from lmexp.guest import keep_torch_settings
from lmexp.hardware import Hardware
from lmexp.hardware.host import RankInfo
from lmexp.launch.cluster import JobStore, external_rank, meeting_point
from lmexp.launch.rank import Job, Outcome, Watchdog, needs_group, run_rank
from lmexp.launch.session import Solo, meet, session, uses_agent_store
from lmexp.launch.workers import devices_asked_for, run_in_workers
from lmexp.run import Run
from lmexp.run.evaluation import Evaluation
from lmexp.run.opening import Origin, changes_from, new_folder_name, open_attempt
from lmexp.run.start import find_start
from lmexp.store import Checkpoint, RunFolder
from lmexp.store.lock import await_folder, writer_of
from lmexp.store.outputs import check_answers_files

Prepare = Callable[[Setup], AbstractContextManager[Job | Outcome]]
"""Gives an outcome if there is nothing left to do."""

_named: list[Path] = []  # the folders that torchrun's store has named, since a script may start several runs


def train(
    config: Config,
    origin: Origin,
    *,
    saved_tokenizer: Path | None = None,
    fresh_workers: bool = False,
    choose_folder: Callable[[Run], Path] | None = None,
    alone: bool = False,
) -> Outcome:
    """Start or continue a run. One that a signal stopped ends the program.

    With `fresh_workers` the run is one of several: this process does not train, and outlives the run's failure.
    With `alone` it is this launcher's own, and the others take no part.
    """

    @contextmanager
    def prepare(setup: Setup) -> Iterator[Job | Outcome]:
        run = Run(setup.config, saved_tokenizer, setup.processes)
        path = choose_folder(run) if choose_folder else run.config["run"]["dir"] or default_folder()
        with open_attempt(run, Path(path), origin) as attempt:
            folder = attempt.folder
            if attempt.ended:
                result = folder.result or {}
                say(f"{folder.path} has already {result['status']}, at step {result['step']}.")
                yield result | {"folder": str(folder.path), "had_ended": True}
            else:
                from lmexp.run import training

                yield Job(run, partial(training.train, attempt), folder, writer_of(folder.path))

    with session(config["hw"]):
        return _launch(inherit_choices(config), prepare, fresh_workers, alone)


def evaluate(config: Config, names_data: bool = False) -> Metrics:
    """Score the weights that `config` would start from. Unless the user names the data, it must be the run's own."""

    @contextmanager
    def prepare(setup: Setup) -> Iterator[Job]:
        from lmexp.run import training

        run = Evaluation(setup.config, processes=setup.processes)
        check_answers_files(run.config)
        _ = run.dims, run.evals, run.validator, find_start(run, None)  # refuse before any worker starts
        if not names_data:
            run.check_same_data()
        say(run.describe())
        yield Job(run, partial(training.evaluate, run))

    return _launch(config, prepare)


def replay(
    config: Config, folder: RunFolder, checkpoint: Checkpoint | None, step: int, saved_tokenizer: Path | None
) -> Outcome:
    """Repeat the steps of `folder`'s run from `checkpoint`, or else from its start, and report on `step`."""

    @contextmanager
    def prepare(setup: Setup) -> Iterator[Job]:
        from lmexp.run import replaying

        run = Run(setup.config, saved_tokenizer, setup.processes)
        run.check()
        if changes := changes_from(folder, run):
            raise UserError(
                "A replay may change only how the run is carried out, and this is another experiment:\n"
                + "\n".join(f"  {change}" for change in changes)
            )
        find_start(run, checkpoint)
        yield Job(run, partial(replaying.replay, run, checkpoint, step))

    return _launch(config, prepare)


def local_setup(config: Config, alone: bool = False) -> Setup:
    """One that this node can start."""
    info = None if alone else external_rank()
    setup = resolve_setup(config, info.processes if info else None)
    hardware = setup.hardware
    devices_asked_for.add(hardware.device_type)
    if not info:
        workers = setup.processes // hardware.nodes
        if hardware.nodes > 1:
            meeting_point(RankInfo(), hardware)
        if hardware.launcher == "deepspeed" and not importlib.util.find_spec("deepspeed"):
            raise UserError("hw.launcher=deepspeed needs DeepSpeed: install lmexp's `deepspeed` extra.")
    elif info.whole_node:
        workers = hardware.devices or hardware.device_count() or 1
        setup = resolve_setup(config, info.processes * workers)
    else:
        workers = 1
        check_devices(hardware, info.local_processes)
    hardware.require(workers, setup.config["train"]["compile"])
    stay_on_one_thread()
    return setup


def check_devices(hardware: Hardware, local_processes: int) -> None:
    """Where a launcher starts a process for each device."""
    if hardware.devices not in (None, local_processes):
        raise UserError(
            f"hw.devices={hardware.devices}, but the launcher started {local_processes} processes on "
            "this node: set hw.devices=null."
        )


def default_folder(prefix: str = "") -> Path:
    """A new name. torchrun's store remembers it, so that ranks which it restarts go on in the folder that they had."""
    env, name = os.environ, new_folder_name(prefix)
    if uses_agent_store() and int(env.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        store = JobStore((env["MASTER_ADDR"], int(env["MASTER_PORT"])), "lmexp/folders", timeout_minutes=1).connect()
        name = Path(store.compare_set(repr((sys.argv, len(_named))), "", str(name)).decode())
        _named.append(name)
    return name


def _launch(config: Config, prepare: Prepare, fresh_workers: bool = False, alone: bool = False) -> Outcome:
    with session(config["hw"]), ExitStack() as stack:
        setup = local_setup(config, alone)
        launchers = Solo() if alone else meet(setup.hardware)
        job = _prepare_on_leader(setup, launchers, lambda: stack.enter_context(prepare(setup)))
        if not isinstance(job, Job):
            return job
        job_store = launchers.new_job_store()
        with signals.deferred():
            try:
                outcome = _execute(job, launchers.info, job_store, fresh_workers)
            except Exception as error:
                _, message = explain(error)
                if launchers.leads:
                    job.record_failure(message)
                if not fresh_workers:
                    raise
                return {"status": "failed", "error": message}
            if outcome.get("signalled") and job.folder and launchers.leads:
                command = shlex.join(["lmexp", "resume", outcome["folder"]])
                advice = "Repeat the command to go on." if fresh_workers else f"Continue with: {command}"
                say(for_the_caller(f"Saved step {outcome['step']} and stopped. {advice}"))
        if outcome.get("signalled"):
            signals.exit_stopped()
        return outcome


def _prepare_on_leader(setup: Setup, launchers: Solo, prepare: Callable[[], Job | Outcome]) -> Job | Outcome:
    """The leader's config and folder are everyone's. No rank starts before every node has opened the data."""
    if launchers.info.processes == 1:
        return prepare()
    job: Job | Outcome = {}
    ours = f"{setup.processes} {setup.hardware.device_type} ranks"

    def lead() -> bytes:
        nonlocal job
        return pickle.dumps(job := prepare())

    def follow() -> None:
        nonlocal job
        if not launchers.leads and isinstance(job := pickle.loads(prepared), Job):
            if job.folder:
                await_folder(job.folder.path, job.writer)
            if ours != theirs:
                raise UserError(f"This node would make it {ours}, and the first {theirs}: give all the same hw.")
            _ = job.run.dims, job.run.evals

    prepared, theirs = launchers.on_leader(lambda: (lead(), ours))
    launchers.on_each(follow)
    return job


def _execute(job: Job, info: RankInfo, job_store: JobStore | None, fresh_workers: bool) -> Outcome:
    if not fresh_workers:
        if job_store and external_rank() and job.run.processes == info.processes:
            return run_rank(job, info, job_store, Watchdog(os.getppid(), job.report, job_store))
        if not needs_group(job.run):
            job.run.hardware.activate()
            return job.do()
    return run_in_workers(job, info, job_store)


def stay_on_one_thread() -> None:
    """Checks compute in the launcher, and a forked worker would hang on a thread pool that it did not inherit."""
    import torch

    keep_torch_settings()
    torch.set_num_threads(1)
