"""A small experiment, and what it means for two runs of it to agree."""

import json
import random
import time
from pathlib import Path

import psutil
import pytest

from tests.harness import read_checkpoint, read_metrics

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "then", "it", "sleeps"]
SGD = ["optimizer=sgd", "optimizer.lr=0.3", "train.clip_norm=0.5"]  # Adam would hide a wrongly scaled gradient


def write_documents(path, count=40, seed=0):
    """Runs of one-letter documents among longer ones, so that rows differ widely in their number of targets."""
    draw = random.Random(seed)
    texts = []
    for _ in range(count):
        texts += ["a"] * 6 if draw.random() < 0.3 else [" ".join(draw.choices(WORDS, k=draw.randint(2, 9)))]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def small_experiment(folder):
    """About 50 rows, so that an epoch is over within seven steps."""
    return [
        *("model.width=32", "model.layers=3", "model.heads=4", "model.kv_heads=2", "model.mlp_width=48"),
        *("data=text", f"data.path={write_documents(folder / 'documents.jsonl')}", "data.val_fraction=0.11"),
        *("data.seq_len=16", "data.isolate_documents=true", "train.batch_size=8"),
        *("precision=fp32", "hw=cpu", "run.sample_tokens=0"),
    ]


def read_result(run):
    return json.loads(Path(run, "result.json").read_text())


def assert_identical(run, reference):
    assert read_metrics(run) == read_metrics(reference)
    ours, theirs = read_checkpoint(run, ""), read_checkpoint(reference, "")
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []


def assert_close(run, reference, tolerance):
    """Relative differences: of each logged value, and of each weight as a vector."""
    for key in ("step", "rows", "tokens", "targets"):
        assert read_metrics(run, key) == read_metrics(reference, key)
    for key in ("train/loss", "train/grad_norm", "val/loss"):
        assert read_metrics(run, key) == pytest.approx(read_metrics(reference, key), rel=tolerance), key
    ours, theirs = read_checkpoint(run), read_checkpoint(reference)
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert ours[name].dist(weight) <= tolerance * max(weight.norm(), 0.01), name


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def wait_for_step(run, step):
    path = Path(run, "metrics.jsonl")
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= step)
