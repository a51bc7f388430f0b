"""On each rank: put a run's parts together, and hand them to the loop."""

import importlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from lmexp.console import say, warn
from lmexp.contracts import Metrics, Scorer, Strategy
from lmexp.data import batches
from lmexp.evals import scorer
from lmexp.loggers.profiler import profiling
from lmexp.ranks import own_rank
from lmexp.run.opening import Attempt
from lmexp.run.parts import Run
from lmexp.run.recorder import Recorder
from lmexp.run.start import Start, find_start
from lmexp.run.summary import describe
from lmexp.store.checkpoint import verified_elsewhere
from lmexp.store.checkpoint_writer import AsyncCheckpointWriter
from lmexp.sync import Replicas
from lmexp.training.checkpointing import CheckpointManager
from lmexp.training.loop import Intervals, Loop
from lmexp.training.metrics import TrainMetrics
from lmexp.training.stop import StopCoordinator

EVAL_TOKENS_PER_BATCH = 4096  # at least; scoring keeps no activations


def train(attempt: Attempt) -> dict[str, Any]:
    """The contents of `result.json` on rank 0, and the status on the others."""
    run, folder, leader = attempt.run, attempt.folder, own_rank() == 0
    run.check()
    with verified_elsewhere():
        start = find_start(run, attempt.checkpoint, own_rank() * run.dims.replicas // run.processes, attempt.parent)
    if leader:
        say(describe(run, folder, start))
        for text in (*run.dataset.warnings, *start.notes, *run.layout.notes):
            warn(text)
    recorder = Recorder(run, folder, leader)
    loop = _assemble_loop(attempt, start, recorder.log)
    rows = batches(
        replace(run.dataset, isolated=run.spec.isolated),
        start.cursor,
        batch_size=run.config["train"]["batch_size"],
        share=loop.strategy.share,
        seed=run.config["seed"],
        pin_memory=run.hardware.pins_memory,
    )
    status = "failed"
    try:
        recorder.start(start.last_logged_step)
        with profiling(run.hardware, folder.path, **run.config["profile"]) as after_update, closing(rows):
            status = loop.run(rows, after_update)
    finally:
        recorder.finish(status)
    details = {"signalled": True} if loop.stop.stopping and status == "stopped" else {}
    return folder.write_result(status, loop.progress.step, **details) if leader else {"status": status} | details


def evaluate(run: Run) -> Metrics:
    """The run's evals alone, on the weights that it would start from."""
    evals = run.evals
    with verified_elsewhere():
        start = find_start(run, None)
    score = _scorer(run, start_strategy(run, start), StopCoordinator(lagged=False).stop_if_asked)
    return {name: value for each in evals.values() for name, value in each(score).items()}


def start_strategy(run: Run, start: Start) -> Strategy:
    if run.config["train"]["deterministic"]:
        torch.use_deterministic_algorithms(True)
    if run.spec.compile:
        torch.compiler.reset()  # or an earlier run in this process would count against the limit of recompilations
        # If nobody asked for it, a failure to compile may not end the run.
        importlib.import_module("torch._dynamo").config.suppress_errors = run.config["train"]["compile"] is None
    run.hardware.tune_allocator(run.parameter_count)
    run.hardware.allow_fast_fp32(run.config["precision"] != "fp32")
    return run.layout.start(replace(run.spec, initial_weight=start.initial_weight), run.dims, start.saved)


def _assemble_loop(attempt: Attempt, start: Start, log: Callable[[Metrics], None]) -> Loop:
    run, config = attempt.run, attempt.run.config
    peak_tokens_per_second = _peak_tokens_per_second(run)  # before the strategy cuts the model up
    strategy = start_strategy(run, start)
    metrics = TrainMetrics(
        start.progress,
        strategy,
        run.hardware,
        replicas=run.dims.replicas,
        rows_per_epoch=run.dataset.rows_per_epoch,
        lr=config["optimizer"].get("lr", 1.0),
        peak_tokens_per_second=peak_tokens_per_second,
    )
    sync = Replicas(run.sync_methods, strategy.weights(), strategy.peers, start.saved and start.saved.under("sync/"))
    writer = AsyncCheckpointWriter(
        attempt.folder.checkpoints_path, config["checkpoint"]["keep"], config["checkpoint"]["keep_every"]
    )
    stop = StopCoordinator(lagged=run.dims.replicas > 1)
    return Loop(
        progress=start.progress,
        cursor=start.cursor,
        intervals=_intervals(run),
        strategy=strategy,
        sync=sync,
        schedule=run.schedule,
        evals=run.evals,
        score=_scorer(run, strategy, stop.stop_if_asked),
        checkpoints=CheckpointManager(writer, strategy, sync, attempt.checkpoint.step if attempt.checkpoint else None),
        metrics=metrics,
        stop=stop,
        log=log,
    )


def _peak_tokens_per_second(run: Run) -> float | None:
    peak = run.hardware.flops_per_second(run.spec.precision.compute)
    flops_per_token = run.model.flops_per_token(run.seq_len)
    return peak * run.processes / flops_per_token if peak and flops_per_token else None


def _scorer(run: Run, strategy: Strategy, between_batches: Callable[[], None]) -> Scorer:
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
        eval_every={name: node["every"] for name, node in run.config["eval"].items()},
        save_every=checkpoint["every"],
        keep_every=checkpoint["keep_every"],
        save_every_minutes=checkpoint["every_minutes"],
        max_skipped_steps=train["max_skipped_steps"],
    )
