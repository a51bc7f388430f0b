"""On each rank: put a run's parts together, and hand them to the loop."""

import copy
import importlib
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lmexp.config import Config
from lmexp.config.keys import starts_trained
from lmexp.config.kinship import goes_on_from
from lmexp.config.stored import checked_config
from lmexp.console import say, warn
from lmexp.contracts import Dataset, Generator, Logger, Metrics, RunInfo, Scorer, Strategy
from lmexp.data import batches
from lmexp.evals import scorer
from lmexp.evals.scoring import generator, run_eval
from lmexp.loggers import Guarded
from lmexp.loggers.profiler import profiling
from lmexp.loggers.terminal import Terminal
from lmexp.models.base import OBJECTIVE
from lmexp.monitors import Monitor
from lmexp.objectives.base import Objective, Policy, Steps
from lmexp.objectives.parameters import lent_shapes, starting_values
from lmexp.parallel.spec import TeacherSpec
from lmexp.ranks import own_rank
from lmexp.run.checks import evals_of_metric
from lmexp.run.evaluation import Evaluation
from lmexp.run.opening import Attempt
from lmexp.run.parts import Run
from lmexp.run.start import Start, find_start
from lmexp.run.summary import describe
from lmexp.store import RunFolder, find_checkpoint
from lmexp.store.checkpoint import Checkpoint, verified_elsewhere
from lmexp.store.metrics import Records
from lmexp.sync import Replicas
from lmexp.training.checkpointing import CheckpointWriter
from lmexp.training.loop import Intervals, Loop
from lmexp.training.metrics import TrainMetrics
from lmexp.training.stop import StopCoordinator
from lmexp.weights.teacher import origin_of

EVAL_TOKENS_PER_BATCH = 4096  # at least; scoring keeps no activations


def train(attempt: Attempt) -> dict[str, Any]:
    """The contents of `result.json` on rank 0, and the status on the others."""
    run, folder, leader = attempt.run, attempt.folder, own_rank() == 0
    run.check()
    start = find_own_start(run, attempt.checkpoint, attempt.parent)
    if leader:
        say(describe(run, folder, start))
        for text in (*run.dataset.warnings, *start.notes, *run.notes()):
            warn(text)
    loggers: list[Logger] = [Terminal(run.steps), *map(Guarded, run.loggers.values())] if leader else []

    def log(record: Metrics) -> None:
        if leader:
            folder.append_metrics(record)
        for logger in loggers:
            logger.log(record)

    loop = _assemble_loop(attempt, start, log)
    rows, steps, prepare = start_steps(run, start, loop.strategy, loop.score)
    status = "failed"
    try:
        for logger in loggers:
            logger.start(_run_info(folder, start.last_logged_step))
        with profiling(run.hardware, folder.path, **run.config["profile"]) as after_update, closing(rows):
            status = loop.run(steps, prepare, after_update)
    finally:
        for logger in reversed(loggers):
            logger.finish(status)
    details = {"signalled": True} if loop.stop.stopping and status == "stopped" else {}
    return folder.write_result(status, loop.progress.step, **details) if leader else {"status": status} | details


def _run_info(folder: RunFolder, step: int) -> RunInfo:
    provenance, config = folder.provenance, folder.config
    return RunInfo(
        id=provenance["id"],
        name=config["run"]["name"],
        group=provenance["sweep"],
        folder=folder.path,
        config=config,
        step=step,
        rewinds=sum(attempt.get("rewound", False) for attempt in provenance["resumes"]),
        records=Records(folder.metrics_path, step),
    )


def evaluate(run: Evaluation) -> Metrics:
    """The run's evals alone, on the weights that it would start from."""
    evals = run.evals
    with verified_elsewhere():
        start = find_start(run, None)
    strategy, stop_if_asked = start_strategy(run, start), StopCoordinator(lagged=False).stop_if_asked
    score, generate = start_scorer(run, strategy, stop_if_asked), generator(strategy, run.tokenizer, stop_if_asked)
    metrics = {name: value for each in evals.values() for name, value in run_eval(each, score, generate).items()}
    if objective := run.validator:
        source = _own_source(run)
        folder = RunFolder(source.run_path) if source else None
        origin = partial(origin_of, checked_config(folder), folder) if folder else None
        objective.policy = _policy(run, strategy, score, replace(run.dataset, train=[]), origin, source)
        if source and isinstance(objective, torch.nn.Module):
            lent = source.weights(run.config["init_weights"]).under(OBJECTIVE)
            objective.to(run.hardware.device).load_state_dict({name: lent.read(name) for name in lent.shapes}, False)
        objective.start(source.tensors.under("objective/") if source else None)
        metrics |= _validate(run, objective, score, generate)
    return metrics


def _own_source(run: Run) -> Checkpoint | None:
    """That of `init_from`, if an objective of the same kind has trained it."""
    checkpoint = find_checkpoint(run.config["init_from"]) if run.config["init_from"] else None
    return checkpoint if checkpoint and goes_on_from(run.config, RunFolder(checkpoint.run_path)) else None


def find_own_start(run: Run, checkpoint: Checkpoint | None, parent: Checkpoint | None = None) -> Start:
    """That of this rank's replica."""
    with verified_elsewhere():
        return find_start(run, checkpoint, own_rank() * run.dims.replicas // run.processes, parent)


def start_strategy(run: Run, start: Start, monitors_at: Callable[[int], list[Monitor]] | None = None) -> Strategy:
    if run.config["train"]["deterministic"]:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # before torch 2.13, it slows every product
        torch.use_deterministic_algorithms(True)
    if run.spec.compile:
        torch.compiler.reset()  # or an earlier run in this process would count against the limit of recompilations
        # If nobody asked for it, a failure to compile may not end the run.
        importlib.import_module("torch._dynamo").config.suppress_errors = run.config["train"]["compile"] is None
    run.hardware.tune_allocator(run.blueprint.parameter_count)
    run.hardware.allow_fast_fp32(run.config["precision"] != "fp32")
    teacher = run.teacher
    is_saved = start.saved and start.saved.under("model/").shapes.keys() >= lent_shapes(run.spec.model).keys()
    of_objective = {} if is_saved else starting_values(run.spec.model, run.build_objective, run.config["seed"])
    if of_objective and not (start.saved or run.config["fork_from"]) and (source := _own_source(run)):
        lent = source.weights(run.config["init_weights"])
        of_objective |= {
            name: lent.read(name) for name, new in of_objective.items() if lent.shapes.get(name) == new.shape
        }
    spec = replace(
        run.spec,
        initial_weight=lambda name: of_objective[name] if name in of_objective else start.initial_weight(name),
        monitors_at=monitors_at,
        generation=run.workload.generation(run.dims),
        teacher=TeacherSpec(teacher.model, teacher.weights().read, run.findings["teacher"]) if teacher else None,
    )
    needed_bytes = run.workload.bytes_if_speed_comes_first(run.dims)  # while the model is whole
    run.schedules.attach("model", spec.model, run.hardware.device if spec.compile else None)
    run.schedules.attach("objective", spec.objective.component)
    spec.objective.has_moving_numbers = run.schedules.moves_numbers_of("objective")
    strategy: Any = run.layout.start(spec, run.dims, start.saved)
    run.schedules.attach_optimizer(strategy.optimizer_state)
    run.schedules.move_to(start.progress.step)
    if needed_bytes:
        run.hardware.keep_freed_memory(needed_bytes)
    return strategy


def start_steps(run: Run, start: Start, strategy: Strategy, score: Scorer) -> tuple[Any, Steps, Callable[[], None]]:
    """The reader, to be closed; the steps that the objective makes of its rows; and what to call before the first."""
    dataset = replace(run.dataset, isolated=run.spec.isolated)
    rows = batches(
        dataset,
        start.cursor,
        batch_size=run.config["train"]["batch_size"],
        share=strategy.share,
        seed=run.config["seed"],
        pin_memory=run.hardware.pins_memory,
        step=start.progress.step,
        batch_ramp=run.batch_sizes.ramp,
        usual_len=run.workload.cut_length(run.dims),
    )
    objective, saved = run.objective, start.saved and start.saved.under("objective/")
    origin = partial(origin_of, run.config) if start.progress.step else None
    objective.policy = _policy(run, strategy, score, dataset, origin, start.parent)
    return rows, objective.steps(rows, start.progress.step), partial(objective.start, saved)


def _policy(
    run: Run,
    strategy: Strategy,
    score: Scorer,
    dataset: Dataset,
    origin: Callable[[], Config] | None,
    lender: Checkpoint | None,
) -> Policy:
    """`origin` says where the objective began, if it has moved the weights since. `lender` has saved its state."""

    def starting_scorer() -> Scorer:
        if origin is None:
            return score
        other = copy.copy(run)  # which builds a model of its own
        other.freeze(run.config | origin())
        return start_scorer(other, start_strategy(other, find_own_start(other, None)), lambda: None)

    theirs = RunFolder(lender.run_path).config["precision"] if lender else None
    saved_precision = None if theirs == run.config["precision"] else theirs
    return Policy(strategy, score, dataset, run.config["seed"], own_rank() == 0, starting_scorer, saved_precision)


def start_replicas(run: Run, start: Start, strategy: Strategy) -> Replicas:
    return Replicas(run.sync_methods, strategy.weights(), strategy.peers, start.saved and start.saved.under("sync/"))


def _assemble_loop(attempt: Attempt, start: Start, log: Callable[[Metrics], None]) -> Loop:
    run, config = attempt.run, attempt.run.config
    peak_tokens_per_second = _peak_tokens_per_second(run)  # before the strategy cuts the model up
    intervals = _intervals(run)
    strategy = start_strategy(run, start, run.monitors.due_by(intervals.due))
    metrics = TrainMetrics(
        start.progress,
        strategy,
        run.hardware,
        replicas=run.dims.replicas,
        rows_per_epoch=run.dataset.rows_per_epoch,
        lr=config["optimizer"].get("lr", 1.0),
        scheduled=run.schedules.at,
        peak_tokens_per_second=peak_tokens_per_second,
        loss_is_cross_entropy=run.objective.is_cross_entropy,
    )
    sync = start_replicas(run, start, strategy)
    keep, keep_every = config["checkpoint"]["keep"], config["checkpoint"]["keep_every"]
    saved_step = attempt.checkpoint.step if attempt.checkpoint else None
    writer = CheckpointWriter(attempt.folder, keep, keep_every, strategy, sync, saved_step, run.frozen_fingerprints)
    scoring = [name for name in run.evals if name != "loss" or len(run.dataset.validation)]
    if starts_trained(config) and not start.progress.step and any(intervals.eval_every[name] for name in scoring):
        start.progress.unlogged = dict.fromkeys(("step", "rows", "tokens", "targets"), 0)
    validates = run.objective.overrides("validate") and "loss" in run.evals
    validation: dict[str, Any] = {"objective.": partial(_validate, run, run.objective)} if validates else {}
    stop = StopCoordinator(lagged=run.dims.replicas > 1)
    return Loop(
        progress=start.progress,
        cursor=start.cursor,
        intervals=intervals,
        strategy=strategy,
        sync=sync,
        schedule=run.schedule,
        move_to=run.schedules.move_to,
        evals=run.evals | run.monitors.as_evals() | validation,
        score=start_scorer(run, strategy, stop.stop_if_asked),
        generate=generator(strategy, run.tokenizer, stop.stop_if_asked),
        checkpoints=writer,
        metrics=metrics,
        stop=stop,
        log=log,
        awaited=set(evals_of_metric(config) if intervals.patience and own_rank() == 0 else ()),
    )


def _validate(run: Run, objective: Objective, score: Scorer, generate: Generator) -> Metrics:
    rows = getattr(run.evals["loss"], "rows", run.dataset.validation)
    return objective.validate(rows, score, generate) if len(rows) else {}


def _peak_tokens_per_second(run: Run) -> float | None:
    peak = run.hardware.flops_per_second(run.spec.precision.compute) if own_rank() == 0 else None  # who logs
    flops_per_token = run.flops_per_token
    return peak * run.processes / flops_per_token if peak and flops_per_token else None


def start_scorer(run: Run, strategy: Strategy, between_batches: Callable[[], None]) -> Scorer:
    score = scorer(
        strategy,
        static_length=run.seq_len if run.hardware.static_shapes else None,
        round_lengths=run.hardware.rounds_shapes,
        needs_positions=run.model.needs_positions,
        tokens_per_batch=max(strategy.micro_batch_size * run.seq_len, EVAL_TOKENS_PER_BATCH),
        between_batches=between_batches,
    )
    # Rows of every length would each be compiled anew.
    return torch.compiler.set_stance("force_eager")(score) if run.spec.compile else score


def _intervals(run: Run) -> Intervals:
    train, checkpoint = run.config["train"], run.config["checkpoint"]
    return Intervals(
        last_step=run.steps,
        stop_at=train["stop_at"],
        log_every=train["log_every"],
        eval_every={name: node["every"] for name, node in run.config["eval"].items()}
        | {"objective.": run.config["eval"].get("loss", {}).get("every")}
        | {f"monitor.{name}": every for name, every in run.monitors.every.items()},
        save_every=checkpoint["every"],
        keep_every=checkpoint["keep_every"],
        save_every_minutes=checkpoint["every_minutes"],
        max_skipped_steps=train["max_skipped_steps"],
        patience=train["patience"],
    )
