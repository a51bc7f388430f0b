"""Real signals, crashes and failed writes. Each costs at most the steps since the last checkpoint."""

import functools
import os
import pty
import shutil
import signal
import sys
import time

import psutil
import pytest

from lmexp import signals
from tests.experiments import assert_identical, is_alive, read_result, wait_for_step, wait_until
from tests.harness import Command, read_metrics
from tests.launch import faults

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, small):
    lmexp = Command(tmp_path_factory.mktemp("undisturbed"))

    @functools.cache
    def run(layout):
        lmexp(*faults.overrides(small), f"parallel={layout}", f"run.dir={layout}")
        return lmexp.folder / layout

    return run


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        ("single", "step5:0:SIGINT"),
        ("single", "eval:0:SIGUSR1"),
        ("fsdp", "step5:1:SIGTERM"),
        ("fsdp", "step5:1:launcher_SIGUSR1"),
        ("single", "step5:0:SIGHUP"),
        ("fsdp", "eval:1:SIGINT"),
        ("pipeline", "eval:0:SIGTERM"),
        ("deepspeed", "step5:1:launcher_SIGTERM"),
    ],
)
def test_a_signal_saves_and_the_same_command_goes_on(lmexp, small, undisturbed, layout, fault):
    command, run = [*faults.overrides(small), f"parallel={layout}", "run.dir=run"], lmexp.folder / "run"
    assert "lmexp resume" in lmexp(*command, env={"FAULT": fault}, status=143).stdout
    result = read_result(run)
    assert result["status"] == "stopped" and f"step_{result['step']}" in checkpoints(run)
    if "launcher" not in fault:  # which takes a moment to pass it on
        assert result["step"] == (6 if fault.startswith("eval") else 5)
    lmexp(*command)
    assert_identical(run, undisturbed(layout))


@pytest.mark.parametrize(
    ("layout", "action", "message"),
    [
        ("fsdp", "raise", "ZeroDivisionError: a bug on one rank"),
        ("fsdp", "SIGKILL", "Rank 1 was killed by SIGKILL"),
        ("fsdp", "SIGSTOP", "Rank 1 was stopped"),
        ("fsdp", "exit", "Rank 1 called sys.exit(0)"),
        ("pipeline", "allocate", "Lower train.micro_batch_size"),
        ("fsdp", "fill_disk", "Rank 1 could not write"),
    ],
)
def test_one_ranks_failure_is_shown_once_and_loses_little(lmexp, small, undisturbed, layout, action, message):
    command, run = [*faults.overrides(small), f"parallel={layout}", "run.dir=run"], lmexp.folder / "run"
    lmexp(*command, "train.stop_at=4")
    done = lmexp(*command, env={"FAULT": f"step7:1:{action}"}, status=1)
    assert done.output.count(message) == 1
    assert done.output.count("Traceback") == (action == "raise")
    assert read_result(run)["status"] == "failed"
    assert checkpoints(run) == (["step_4", "step_6"] if action in ("raise", "allocate") else ["step_4"])
    lmexp(*command)
    assert_identical(run, undisturbed(layout))


def test_workers_die_with_their_launcher_and_leave_no_lock(lmexp, small):
    command = [*small, "parallel=ddp", "train.steps=1e6", "checkpoint.every_minutes=0.001", "run.dir=run"]
    started = lmexp.start(*command)
    wait_for_step(lmexp.folder / "run", 1)
    wait_until(lambda: any((lmexp.folder / "run").glob("checkpoints/step_*")))
    workers = psutil.Process(started.pid).children(recursive=True)
    started.process.kill()
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_alive, workers)), 30)
    last = read_metrics(lmexp.folder / "run", "step")[-1] + 2
    assert "continuing after step" in lmexp(*command, f"train.stop_at={last}").stdout
    assert read_metrics(lmexp.folder / "run", "step") == list(range(1, last + 1))


def test_replicas_stop_together_though_their_votes_lag(lmexp, small):
    experiment = [*faults.overrides(small), "sync=diloco", "sync.diloco.every=4", "train.steps=1000"]
    experiment += ["eval=none", "checkpoint.every=null"]
    experiment = [each for each in experiment if not each.startswith("eval.")]
    lmexp(*experiment, "run.dir=run", env={"FAULT": "step5:1:SIGTERM"}, status=143)
    end = f"train.stop_at={read_result(lmexp.folder / 'run')['step'] + 5}"
    lmexp(*experiment, end, "run.dir=run")
    lmexp(*experiment, end, "run.dir=whole")
    assert_identical(lmexp.folder / "run", lmexp.folder / "whole")


@pytest.mark.parametrize("layout", ["single", "ddp"])
def test_a_second_ctrl_c_does_not_wait_for_a_stuck_rank(lmexp, small, layout):
    command = [*faults.overrides(small), f"parallel={layout}", "run.dir=run"]
    started = lmexp.start(*command, env={"FAULT": "step3:0:sleep_1000"})
    wait_for_step(lmexp.folder / "run", 2)
    workers = psutil.Process(started.pid).children()
    os.kill(started.pid, signal.SIGINT)
    time.sleep(1)
    os.kill(started.pid, signal.SIGINT)
    started.wait(130)
    wait_until(lambda: not any(map(is_alive, workers)), 30)


def test_a_signal_is_passed_on_once_and_then_forgotten():
    heard = []
    previous = signal.signal(signal.SIGUSR1, lambda number, frame: heard.append(number))
    with signals.deferred():
        signal.raise_signal(signal.SIGUSR1)
        assert not heard
    with signals.deferred():
        assert not signals.received
    signal.signal(signal.SIGUSR1, previous)
    assert heard == [signal.SIGUSR1]


def test_under_nohup_and_without_standard_output_it_trains_on(lmexp, small):
    shell = ["nohup", "sh", "-c", 'exec "$@" >&-', "sh", sys.executable]
    lmexp.spawn(*faults.overrides(small), "run.dir=run", through=shell, env={"FAULT": "step5:0:SIGHUP"}).wait()
    assert read_result(lmexp.folder / "run")["status"] == "finished"


@pytest.mark.parametrize(("connect", "layout"), [(os.pipe, "ddp"), (pty.openpty, "single")], ids=["pipe", "terminal"])
def test_it_trains_on_when_its_reader_has_gone(lmexp, small, connect, layout):
    reader, writer = connect()
    started = lmexp.spawn(*faults.overrides(small), f"parallel={layout}", "run.dir=run", output=writer)
    assert os.read(reader, 1)
    os.close(reader)
    os.close(writer)
    started.wait()
    assert read_result(lmexp.folder / "run")["status"] == "finished"


@pytest.mark.parametrize("layout", ["single", "fsdp"])
def test_a_run_whose_folder_was_deleted_and_reused_writes_nothing_more(lmexp, small, layout):
    command, run = [*small, "run.dir=run"], lmexp.folder / "run"
    first = lmexp.start(*command, f"parallel={layout}", "train.steps=1e6", "checkpoint.every=null")
    wait_for_step(run, 1)
    processes = [psutil.Process(first.pid), *psutil.Process(first.pid).children()]
    for process in processes:
        process.suspend()
    wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
    shutil.rmtree(run)
    lmexp(*command, "train.steps=2")
    files = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for process in processes:
        process.resume()
    assert "no longer this run's folder" in first.wait(1).stderr
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == files


def test_a_signal_ends_a_command_that_has_nothing_to_save(lmexp, small):
    lmexp(*faults.overrides(small), "train.steps=4", "run.dir=run")
    before = read_result(lmexp.folder / "run")
    scoring = ["eval", "run", f"eval.loss._target_={faults.__name__}.FaultyLoss"]
    for command, moment in ((scoring, "eval"), (["replay", "run", "--step", "3"], "step1")):
        assert "Traceback" not in lmexp(*command, env={"FAULT": f"{moment}:0:SIGTERM"}, status=143).output
    assert read_result(lmexp.folder / "run") == before
