import json
import os
import shutil
import sys

import psutil
import pytest

from lmexp.loggers import Wandb
from tests.commands.support import TEXT, TINY
from tests.harness import read_metrics
from tests.launch import faults

pytestmark = pytest.mark.usefixtures("wandb_server")


def record(step):
    return {"step": step, "tokens": 100 * step, "train/loss": 1 / step}


def attempt(run, steps, status="finished", **settings):
    logger = Wandb(**settings)
    logger.start(run)
    for step in steps:
        logger.log(record(step))
    logger.finish(status)


def offline_bytes(run):
    return b"".join(path.read_bytes() for path in run.folder.glob("wandb/offline-run-*-abc123/*.wandb"))


def test_a_stopped_run_continues_under_its_id_with_each_step_once(run, wandb_server):
    attempt(run, [1, 2], "failed", project="paper", tags=["a"])
    attempt(run._replace(step=2), [3, 4], project="paper")

    assert list(wandb_server.runs) == ["abc123"]
    sent = wandb_server.runs["abc123"]
    assert (sent["displayName"], sent["groupName"], sent["tags"]) == ("tiny-1M", "sweep", ["a"])
    config = json.loads(sent["config"])
    assert {key: config[key]["value"] for key in run.config} == run.config
    assert [line["_step"] for line in sent["history"]] == [1, 2, 3, 4]
    assert [{key: line[key] for key in record(1)} for line in sent["history"]] == [*map(record, [1, 2, 3, 4])]
    assert sent["exit_codes"] == [1, 0]


@pytest.mark.full
def test_jobs_in_one_process_get_a_run_each_and_leave_no_process(run, wandb_server):
    before = set(psutil.Process().children())
    attempt(run, [1], "diverged")
    attempt(run._replace(id="def456"), [1], "stopped")
    assert {name: run["exit_codes"] for name, run in wandb_server.runs.items()} == {"abc123": [1], "def456": [0]}
    assert set(psutil.Process().children()) <= before


@pytest.mark.full
def test_no_credential_reaches_the_folder_or_the_server(run, wandb_server, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lmexp", "data.path=https://me:hunter2@host/file"])
    attempt(run, [1])
    stored = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    for content in (stored, b"".join(wandb_server.bodies)):
        assert b"train/loss" in content
        assert b"hunter2" not in content
        assert os.environ["WANDB_API_KEY"].encode() not in content


@pytest.mark.parametrize("asked_by", ["config", "environment"])
def test_offline_sends_nothing(run, wandb_server, monkeypatch, asked_by):
    if asked_by == "environment":
        monkeypatch.setenv("WANDB_MODE", "offline")
    attempt(run, [1], mode="offline" if asked_by == "config" else None)
    assert b"train/loss" in offline_bytes(run)
    assert wandb_server.bodies == []


def test_without_a_login_it_records_offline_and_asks_nothing(run, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.setattr("wandb.errors.term.can_use_terminput", lambda: pytest.fail("prompted"))
    attempt(run, [1])
    assert "wandb login" in capsys.readouterr().err
    assert b"train/loss" in offline_bytes(run)


@pytest.mark.full
def test_an_outage_at_the_start_records_offline(run, wandb_server, capsys):
    wandb_server.down = True
    attempt(run, [1], timeout_seconds=1)
    assert "wandb sync" in capsys.readouterr().err
    assert b"train/loss" in offline_bytes(run)


@pytest.mark.full
def test_an_outage_in_the_middle_blocks_neither_logging_nor_the_end(run, wandb_server):
    logger = Wandb(timeout_seconds=5)
    logger.start(run)
    wandb_server.down = True
    logger.log(record(1))
    logger.finish("finished")
    assert wandb_server.runs["abc123"]["history"] == []
    assert b"train/loss" in next(run.folder.glob("wandb/run-*/*.wandb")).read_bytes()


@pytest.mark.full
def test_training_on_two_ranks_and_resuming_gives_one_run_with_the_folders_metrics(lmexp, wandb_server):
    (lmexp.folder / "text.txt").write_text(TEXT)
    lmexp(*TINY, "data.path=text.txt", "parallel=ddp", "logger=wandb", "train.stop_at=2", "run.dir=a")
    (lmexp.folder / "a").rename(lmexp.folder / "moved")
    lmexp("resume", "moved")

    (sent,) = wandb_server.runs.values()
    assert sent["displayName"].startswith("tiny-")
    assert sent["exit_codes"] == [0, 0]
    records = read_metrics(lmexp.folder / "moved")
    assert [{key: line[key] for key in each} for line, each in zip(sent["history"], records, strict=True)] == records


@pytest.mark.full
def test_after_a_crash_a_new_run_holds_the_repeated_steps_own_values(lmexp, small, wandb_server):
    command = [*faults.overrides(small), "train.steps=8", "logger=wandb", "run.dir=run"]
    lmexp(*command, "train.stop_at=6")
    shutil.rmtree(lmexp.folder / "run" / "checkpoints" / "step_6")  # as if it had been killed before the save
    lmexp(*command, "train.micro_batch_size=2", "train.stop_at=7")  # which draws other dropout masks
    lmexp(*command)

    crashed, successor = ([line["train/loss"] for line in each["history"]] for each in wandb_server.runs.values())
    assert successor == read_metrics(lmexp.folder / "run", "train/loss")
    assert crashed[:4] == successor[:4] and crashed[4] != successor[4]


@pytest.mark.full
def test_monitors_reach_both_trackers_and_only_samples_the_terminal(lmexp, small, wandb_server):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monitors = ["monitor=[gradients,samples]", "monitor.gradients.every=2", "monitor.samples.prompts=['<b>']"]
    done = lmexp(*small, *monitors, "logger=[wandb,tensorboard]", "train.steps=3", "train.log_every=9", "run.dir=run")
    key, records = "grad_norm/head.norm.weight", read_metrics(lmexp.folder / "run")
    assert [record["step"] for record in records] == [2, 3] and records[1]["samples/0"].startswith("<b>")
    assert "samples/0 at step 3: | <b>" in done.output and "grad_norm" not in done.output
    (sent,) = wandb_server.runs.values()
    assert [(line[key], line.get("samples/0")) for line in sent["history"]] == [
        (r[key], r.get("samples/0")) for r in records
    ]
    events = EventAccumulator(str(lmexp.folder / "run" / "tensorboard" / "steps")).Reload()
    assert [point.value for point in events.Scalars(key)] == pytest.approx([record[key] for record in records])
    assert events.Tensors("samples/0/text_summary")[0].tensor_proto.string_val[0].startswith(b"    <b>")
