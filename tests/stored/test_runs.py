"""Runs that earlier releases wrote, which every later one must open."""

import json
import shutil
from pathlib import Path

import pytest

from tests.experiments import read_result
from tests.harness import Command, read_metrics
from tests.stored.recipes import OWN_FUNCTION, PAUSE, RECIPES, SWEEP, command, digest_of_export, environment

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]"))
# Version 1 counted a second gather of FSDP's embedding and head in each step, which is not made.
OVERCOUNTED_BYTES = (2 * 257 * 8 + 8) * 4 // 2
each_run = pytest.mark.parametrize("name", RECIPES)


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def lmexp(request, tmp_path, monkeypatch):
    """The command, in a copy of a version's folder."""
    folder = shutil.copytree(request.param, tmp_path / "stored")
    for variable, value in environment(folder).items():
        monkeypatch.setenv(variable, value)
    return Command(folder)


def expected(lmexp, name):
    return json.loads((lmexp.folder / "expected.json").read_text())[name]


def moved_data(name):
    return next(each for each in command(name) if each.startswith("data.path="))


def assert_same_curve(lmexp, run, name):
    """Within the rounding of another processor, and in the metrics that there were then."""
    for ours, theirs in zip(read_metrics(lmexp.folder / run), expected(lmexp, name)["metrics"], strict=True):
        if name == "sharded_stream":
            theirs["sync/bytes"] -= OVERCOUNTED_BYTES * max(theirs["step"] - PAUSE, 0)
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=2e-5)


@each_run
def test_it_resumes_to_the_same_curve(lmexp, name):
    assert f"continuing after step {PAUSE}" in lmexp("resume", name, moved_data(name)).stdout
    assert_same_curve(lmexp, name, name)


@pytest.mark.full
@each_run
def test_the_command_that_made_it_goes_on_with_it(lmexp, name):
    assert f"continuing after step {PAUSE}" in lmexp(*command(name), f"run.dir={name}").stdout
    assert_same_curve(lmexp, name, name)


@pytest.mark.full
@each_run
def test_its_fork_has_the_same_curve(lmexp, name):
    lmexp("fork", name, moved_data(name), "run.dir=fork")
    assert_same_curve(lmexp, "fork", name)


@pytest.mark.full
@each_run
def test_it_exports_the_same_tensors(lmexp, name):
    lmexp("export", name, "out")
    assert digest_of_export(lmexp.folder / "out") == expected(lmexp, name)["export"]


@pytest.mark.full
def test_a_wrapped_run_still_starts_another_and_a_new_one_is_the_decoder(lmexp):
    lmexp(*command("wrapped_experts"), "init_from=wrapped_experts", "run.dir=next")
    assert all(read_metrics(lmexp.folder / "next", "train/balance")[step] > 0 for step in range(4))
    lmexp(*command("wrapped_experts"), "model.balance=none", "optimizer.lr=0.1", "run.dir=new")
    losses = [record["train/loss"] for record in expected(lmexp, "wrapped_experts")["metrics"]]
    assert read_metrics(lmexp.folder / "new", "train/loss") == pytest.approx(losses, rel=2e-5)
    assert read_metrics(lmexp.folder / "new", "expert_load_max/blocks.0")


def test_its_config_alone_reproduces_it(lmexp):
    shutil.copy(lmexp.folder / "native" / "config.yaml", lmexp.folder / "frozen.yaml")
    lmexp("reproduce", "frozen.yaml", moved_data("native"), "train.stop_at=null", "run.dir=again")
    assert_same_curve(lmexp, "again", "native")


@pytest.mark.full
@pytest.mark.parametrize("again", ["resume own/run data.path=tides.jsonl --config-dir own", "run.dir=own/run"])
def test_a_model_that_a_function_made_goes_on(lmexp, again):
    lmexp("export", "own/run", "out", "--config-dir", "own")
    done = lmexp(*([] if again.startswith("resume") else OWN_FUNCTION), *again.split())
    assert f"continuing after step {PAUSE}" in done.stdout and "changed" not in done.stderr
    lmexp(*OWN_FUNCTION, "run.dir=whole")
    losses = (read_metrics(lmexp.folder / run, "train/loss") for run in ("own/run", "whole"))
    assert next(losses) == pytest.approx(next(losses), rel=2e-5)


def test_a_run_whose_chats_are_now_read_otherwise_says_so_and_forks(lmexp):
    refusal = lmexp("resume", "masked_chat", "data.path=masked.jsonl", status=2).output
    assert "first release made this run" in refusal and "lmexp fork" in refusal
    lmexp("fork", "masked_chat", "data.path=masked.jsonl", "run.dir=fork")
    targets = read_metrics(lmexp.folder / "fork", "targets")
    longest_last_reply = len("rises at dawn") + 1
    assert targets[3] - targets[2] <= 4 * longest_last_reply < targets[1] - targets[0]


def test_a_sweep_knows_its_finished_jobs(lmexp):
    assert lmexp(*SWEEP).stdout.count("has already finished") == 2


def test_they_compare(lmexp):
    best, *paused = lmexp("compare", ".", "--json").json["groups"]
    losses = [read_result(lmexp.folder / "sweep" / f"seed={seed}")["metrics"]["val/loss"] for seed in (0, 1)]
    assert (best["n"], best["mean"]) == (2, pytest.approx(sum(losses) / 2))
    names = [Path(run["folder"]).name for group in paused for run in group["runs"]]
    assert sorted(names) == sorted([*RECIPES, "masked_chat", "run"])
