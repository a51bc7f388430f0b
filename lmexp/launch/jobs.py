"""One training run or evaluation, from its config to its outcome."""

import importlib.util
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lmexp import signals
from lmexp.config import Config
from lmexp.console import say
from lmexp.contracts import Metrics
from lmexp.errors import RunError, UserError, explain
from lmexp.launch.place import Place, find_place, join, outside_place
from lmexp.launch.rank import Task, carry_out, out_of_memory_explained, share
from lmexp.launch.watchdog import Watchdog
from lmexp.launch.workers import devices_asked_for, run_in_workers
from lmexp.run import Run
from lmexp.run.defaults import inherit_choices
from lmexp.run.evaluation import Evaluation
from lmexp.run.opening import Attempt, Origin, open_attempt
from lmexp.run.start import find_start
from lmexp.store import RunFolder

Outcome = dict[str, Any]
"""`result.json`'s contents and the run's `folder`; and `announced`, if the user has heard how it ended."""


class Job(NamedTuple):
    """What a launch has prepared. It is empty on a node that hears its task from node 0."""

    task: Task | Outcome | None = None  # an outcome, if there is nothing left to do
    folder: RunFolder | None = None  # in which to record a failure


def train(
    config: Config,
    origin: Origin,
    *,
    saved_tokenizer: Path | None = None,
    fresh_workers: bool = False,
    choose_folder: Callable[[Run], Path] | None = None,
) -> Outcome:
    """Start or continue a run. One that a signal stopped ends the program.

    With `fresh_workers` the run is one of several: this process does not train, and outlives the run's failure.
    """
    run = make_run(inherit_choices(config), saved_tokenizer)

    @contextmanager
    def prepare() -> Iterator[Job]:
        if choose_folder:
            run.config["run"]["dir"] = str(choose_folder(run))
        with open_attempt(run, origin) as attempt:
            if attempt.ended:
                result = attempt.folder.result or {}
                say(f"{attempt.folder.path} has already {result['status']}, at step {result['step']}.")
                yield Job(result | {"folder": str(attempt.folder.path), "announced": True})
            else:
                yield Job(partial(_train, attempt), attempt.folder)

    return _launch(run, prepare, fresh_workers)


def evaluate(config: Config) -> Metrics:
    """Score the weights that `config` would start from."""
    run = make_run(config, kind=Evaluation)

    @contextmanager
    def prepare() -> Iterator[Job]:
        _ = run.grid, run.evals, find_start(run, None)  # refuse before any worker starts
        yield Job(partial(_evaluate, run))

    return _launch(run, prepare, fresh_workers=False)


def make_run(config: Config, saved_tokenizer: Path | None = None, kind: type[Run] = Run) -> Run:
    """A run that this node can start."""
    place = outside_place()
    run = kind(config, saved_tokenizer, place.processes if place else None)
    hardware = run.hardware
    devices_asked_for.add(hardware.device_type)
    if place:
        if hardware.devices not in (None, place.local_processes):
            raise UserError(
                f"hw.devices={hardware.devices}, but the launcher started {place.local_processes} processes on "
                "this node: set hw.devices=null."
            )
    elif hardware.nodes > 1 and not hardware.master_addr:
        raise UserError(f"hw.nodes={hardware.nodes} needs hw.master_addr, the address of node 0.")
    elif hardware.launcher == "deepspeed" and not importlib.util.find_spec("deepspeed"):
        raise UserError("hw.launcher=deepspeed needs DeepSpeed: install lmexp's `deepspeed` extra.")
    hardware.require(1 if place else run.processes // hardware.nodes, run.config["train"]["compile"])
    return run


def is_leader() -> bool:
    """Whether this process is the one that speaks for a launch."""
    return (outside_place() or Place()).rank == 0


def resume_command(outcome: Outcome) -> str:
    return shlex.join(["lmexp", "resume", outcome["folder"]])


def _train(attempt: Attempt) -> Outcome:
    from lmexp.run import training

    _activate(attempt.run)
    return training.train(attempt) | {"folder": str(attempt.folder.path)}


def _evaluate(run: Run) -> Outcome:
    from lmexp.parallel.votes import Interrupted
    from lmexp.run import training

    _activate(run)
    try:
        return training.evaluate(run)
    except Interrupted:
        return {"signalled": True}


def _activate(run: Run) -> None:
    place = outside_place() or find_place() or Place()
    run.hardware.activate(place.local_rank, place.local_processes)


def _launch(run: Run, prepare: Callable[[], AbstractContextManager[Job]], fresh_workers: bool) -> Outcome:
    import torch

    torch.set_num_threads(1)  # a forked worker would hang on a thread pool that it did not inherit
    place = outside_place()
    with ExitStack() as stack:
        if place:
            job = _prepare_on_rank_0(run, place, lambda: stack.enter_context(prepare()))
        elif run.hardware.node_rank == 0:
            job = stack.enter_context(prepare())
        else:
            _ = run.grid  # so that this node too refuses a bad config, and does not wait for node 0
            job = Job()
        with signals.deferred():
            try:
                outcome = _execute(run, job, fresh_workers)
            except Exception as error:
                _, message = explain(error)
                _record_failure(job.folder, message)
                if not fresh_workers:
                    raise
                return {"status": "failed", "error": message}
            if outcome.get("signalled") and job.folder and is_leader():
                say(f"Saved step {outcome['step']} and stopped. Continue with: {resume_command(outcome)}")
    if outcome.get("signalled"):
        signals.exit_stopped()
    return outcome | ({"announced": True} if run.hardware.node_rank else {})  # by node 0


def _execute(run: Run, job: Job, fresh_workers: bool) -> Outcome:
    task, hardware, place = job.task, run.hardware, outside_place()
    needs_group = run.processes > 1 or run.layout.needs_process_group
    if isinstance(task, dict):
        if place or hardware.nodes == 1:
            return task
        task = partial(dict, task)  # the other nodes are waiting to hear it
    if task and place:
        return carry_out(task, place, Watchdog(os.getppid()), partial(_report_failure, job.folder))
    if task and not (needs_group or fresh_workers):
        with out_of_memory_explained():
            return task()
    return run_in_workers(task, hardware, run.processes // hardware.nodes, needs_group)


def _prepare_on_rank_0(run: Run, place: Place, prepare: Callable[[], Job]) -> Job:
    """Under someone else's launcher, rank 0's config and folder are everyone's, and so is its refusal."""
    join(place, run.hardware)
    prepared: Any = None
    if place.rank == 0:
        try:
            prepared = prepare()
        except UserError as error:
            prepared = error
    prepared = share(prepared)
    if isinstance(prepared, UserError):
        raise prepared
    return prepared


def _record_failure(folder: RunFolder | None, message: str) -> None:
    if folder:
        with suppress(RunError, OSError):  # the disk may be what failed
            folder.write_result("failed", error=message)


def _report_failure(folder: RunFolder | None, message: str) -> None:
    print(message, file=sys.stderr, flush=True)
    _record_failure(folder, message)
