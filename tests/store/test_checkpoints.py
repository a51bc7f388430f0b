import json
import os
import pickle
import shutil

import pytest

from lmexp.errors import UserError
from lmexp.store import RunFolder
from lmexp.store.tensors import StoredTensors
from tests.experiments import assert_identical
from tests.harness import Command, read_metrics


@pytest.fixture(scope="module")
def finished(tmp_path_factory, small):
    lmexp = Command(tmp_path_factory.mktemp("finished"))
    lmexp(*small, "train.steps=6", "checkpoint.every=2", "run.dir=run")
    return lmexp.folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def flip_a_byte(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("__0_0.distcp", lambda data: data[:-100]),
        ("__0_0.distcp", flip_a_byte),
        (".metadata", flip_a_byte),
        ("manifest.json", lambda data: data.replace(b'"rows": 48', b'"rows": 40')),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(lmexp, run, finished, name, spoil):
    path = run / "checkpoints" / "step_6" / name
    path.write_bytes(spoil(path.read_bytes()))
    done = lmexp("resume", run)
    assert "step_6, which is damaged" in done.stderr and name in done.stderr
    assert "continuing after step 4" in done.stdout
    assert_identical(run, finished)


@pytest.mark.parametrize("loss", ["damaged", "deleted"])
def test_no_earlier_checkpoint_stands_in_for_the_last_in_a_score(lmexp, run, loss):
    last = run / "checkpoints" / "step_6"
    (last / ".metadata").write_text("") if loss == "damaged" else shutil.rmtree(last)
    assert "name one with --step N" in lmexp("eval", run, status=2).stderr
    assert RunFolder(run).checkpoint(4).step == 4


def test_retention_keeps_the_latest_the_best_and_the_permanent(lmexp, small):
    erratic = ["optimizer=adamw", "optimizer.lr=3", "schedule=constant", "schedule.warmup_steps=12"]
    saving = ["checkpoint.every=1", "checkpoint.keep=2", "checkpoint.keep_every=7", "eval.loss.every=1"]
    lmexp(*small, *erratic, *saving, "train.steps=12", "train.batch_size=1", "run.dir=run")
    losses = read_metrics(lmexp.folder / "run", "val/loss")
    best = losses.index(min(losses)) + 1
    assert best not in (7, 11, 12), "the rate must be high enough to spoil the model"
    kept = {path.name for path in (lmexp.folder / "run" / "checkpoints").iterdir()}
    assert kept == {f"step_{step}" for step in (best, 7, 11, 12)}


@pytest.mark.parametrize("change", ["fork run run.dir=next", "resume run eval.loss.limit=1"])
def test_a_score_is_not_ranked_against_a_parents_or_one_of_other_settings(lmexp, small, change):
    saving = ["checkpoint.every=1", "checkpoint.keep=1", "eval.loss.every=1"]
    lmexp(*small, *saving, "train.steps=5", "train.stop_at=2", "run.dir=run")
    file = lmexp.folder / "run" / "metrics.jsonl"
    first, second = map(json.loads, file.read_text().splitlines())
    file.write_text(f"{json.dumps(first)}\n{json.dumps(second | {'val/loss': 0.01})}\n")
    lmexp(*change.split())
    folder = RunFolder(lmexp.folder / ("next" if "fork" in change else "run"))
    assert folder.checkpoint("best").step == min(folder.metrics()[2:], key=lambda each: each["val/loss"])["step"]
    assert (folder.checkpoints_path / "step_2").exists() == ("resume" in change)


@pytest.mark.parametrize("name", ["provenance.json", "checkpoints/step_6/manifest.json"])
def test_a_newer_format_is_refused_by_name(lmexp, run, name):
    (run / name).write_text(json.dumps(json.loads((run / name).read_text()) | {"format_version": 99}))
    assert "format version 99" in lmexp("resume", run, status=2).stderr


def test_a_line_cut_short_by_a_crash_is_ignored(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "tra')
    assert [record["step"] for record in RunFolder(run).metrics()] == [1, 2, 3, 4, 5, 6]


def test_an_index_that_would_run_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(UserError, match="could run code"):
        StoredTensors.open(tmp_path)
    assert not (tmp_path / "made").exists()
