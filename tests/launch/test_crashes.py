"""SIGKILL at seeded random moments. `make crash-campaign` runs 50 rounds."""

import json
import os
import random
import time
from contextlib import suppress

import psutil
import pytest

from tests.experiments import assert_identical, is_alive, wait_until, write_documents
from tests.harness import Command, read_metrics

ROUNDS = int(os.environ.get("LMEXP_CRASH_ROUNDS", 3))
LAYOUTS = ("single", "fsdp", "deepspeed")
STEPS = 28

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def experiment(tmp_path_factory, small):
    corpus = write_documents(tmp_path_factory.mktemp("corpus") / "documents.jsonl", count=8000)
    saving = ["checkpoint.every=2", "checkpoint.keep=1", "eval.loss.every=5", "eval.loss.limit=8"]
    return [*small, f"data.path={corpus}", "optimizer=adamw", "model.dropout=0.1", f"train.steps={STEPS}", *saving]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, experiment):
    lmexp = Command(tmp_path_factory.mktemp("uninterrupted"))

    def run(layout):
        if not (lmexp.folder / layout).exists():
            lmexp(*experiment, f"parallel={layout}", f"run.dir={layout}")
        return lmexp.folder / layout

    return run


def has_reached(moment, step, run, cache):
    if moment == "cache":
        return any(path.is_dir() for path in cache.rglob("*"))
    if moment == "folder":
        return (run / "provenance.json").exists()
    metrics = run / "metrics.jsonl"
    stepped = metrics.exists() and metrics.read_text().count("\n") >= step
    return stepped and (moment == "step" or any(run.glob("checkpoints/partial_*")))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_killed_run_ends_as_the_uninterrupted_one(lmexp, experiment, uninterrupted, seed):
    draw, layout = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
    run, cache = lmexp.folder / "run", lmexp.folder / "cache"
    command, env = [*experiment, f"parallel={layout}", "run.dir=run"], {"LMEXP_CACHE": str(cache)}
    early, late = sorted(draw.sample(range(1, 12), 2))
    for moment, step in (
        (draw.choice(["cache", "folder", "step"]), early),
        (draw.choice(["save", "save", "step"]), late),
    ):
        started = lmexp.start(*command, env=env)
        while started.process.is_alive() and not has_reached(moment, step, run, cache):
            time.sleep(0.002)
        time.sleep(draw.uniform(0, 0.02))
        processes = []
        with suppress(psutil.NoSuchProcess):
            processes = [psutil.Process(started.pid), *psutil.Process(started.pid).children()]
            for victim in processes if draw.random() < 0.4 else [draw.choice(processes)]:
                victim.kill()
        assert started.wait(None).status != 0, "the run ended before it could be killed"
        wait_until(lambda left=processes: not any(map(is_alive, left)), 30)
        if (run / "result.json").exists():
            assert json.loads((run / "result.json").read_text())["status"] == "failed"
    lmexp(*command, env=env)
    assert read_metrics(run, "step") == list(range(1, STEPS + 1))
    assert_identical(run, uninterrupted(layout))
