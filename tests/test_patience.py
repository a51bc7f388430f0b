"""`train.patience` ends a run where a reader of the whole curve would have ended it."""

import math

import pytest

from lmexp.store.metrics import Ranking
from tests.experiments import assert_identical, read_result
from tests.harness import Command, read_metrics

PATIENCE = 3


def ending_of(losses):
    """The best step and the last."""
    best, waited = None, 0
    for step, loss in losses.items():
        best, waited = (step, 0) if best is None or loss < losses[best] else (best, waited + 1)
        if waited == PATIENCE:
            return best, step
    raise AssertionError("this curve never runs out of patience")


@pytest.fixture(scope="module")
def experiment(small, tmp_path_factory):
    """A third of the validation text is unlike the training text, so its loss falls and then rises."""
    (text := tmp_path_factory.mktemp("validation") / "text.txt").write_text(
        "the lazy dog sleeps " * 2 + "0123456789" * 2
    )
    return [
        *small,
        "optimizer=adamw",
        "optimizer.lr=0.02",
        f"data.val_path={text}",
        "schedule=constant",
        "train.steps=30",
        "eval.loss.every=2",
    ]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, experiment):
    lmexp = Command(tmp_path_factory.mktemp("patience"))
    lmexp(*experiment, "run.dir=whole")
    at_the_end = ["eval=perplexity", "eval.perplexity.every=null", "eval.perplexity.path=${data.path}"]
    printed = lmexp(*experiment, *at_the_end, f"train.patience={PATIENCE}", "run.dir=patient").stdout
    records = read_metrics(lmexp.folder / "whole")
    best, last = ending_of({each["step"]: each["val/loss"] for each in records if "val/loss" in each})
    return lmexp.folder, best, last, at_the_end, printed


def test_it_finishes_on_the_same_curve_and_keeps_the_best(runs):
    folder, best, last, _, printed = runs
    result = read_result(folder / "patient")
    assert (result["status"], result["step"]) == ("finished", last) and last < 30
    assert read_metrics(folder / "patient", "train/loss") == read_metrics(folder / "whole", "train/loss")[:last]
    assert {"val/loss", "perplexity/value"} <= result["metrics"].keys()
    assert (folder / "patient" / "checkpoints" / f"step_{best}").is_dir()
    assert f"not improved since step {best}" in printed


def test_the_count_survives_a_resume_and_a_crash_at_the_end(lmexp, experiment, runs):
    folder, _, last, at_the_end, _ = runs
    lmexp(*experiment, *at_the_end, f"train.patience={PATIENCE}", f"train.stop_at={last - 1}", "run.dir=run")
    assert read_result(lmexp.folder / "run")["status"] == "stopped"
    lmexp("resume", "run")
    assert_identical(lmexp.folder / "run", folder / "patient")
    (lmexp.folder / "run" / "result.json").unlink()
    lmexp("resume", "run")
    assert_identical(lmexp.folder / "run", folder / "patient")
    assert read_result(lmexp.folder / "run")["status"] == "finished"


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    [
        "parallel=fsdp",
        "sync=diloco sync.diloco.every=2 parallel=ddp",
        "parallel=pipeline",
        "parallel=deepspeed parallel.zero_stage=3",
    ],
)
def test_the_ranks_agree(lmexp, experiment, layout):
    lmexp(*experiment, *layout.split(), "hw.devices=2", f"train.patience={PATIENCE}", "run.dir=run")
    run = lmexp.folder / "run"
    _, last = ending_of({each["step"]: each["val/loss"] for each in read_metrics(run) if "val/loss" in each})
    assert (read_result(run)["status"], read_result(run)["step"]) == ("finished", last)


def test_a_misspelt_metric_ends_the_run_at_its_first_evaluation(lmexp, experiment, runs):
    folder, _, _, at_the_end, _ = runs
    misspelt = [*experiment, *at_the_end, f"train.patience={PATIENCE}", "run.metric=val/los"]
    refusal = lmexp(*misspelt, "run.dir=run", status=2).stderr
    assert "one of: val/loss" in refusal and "Saved step 2" in refusal
    lmexp("resume", "run", "run.metric=val/loss")
    assert read_result(lmexp.folder / "run")["step"] == read_result(folder / "patient")["step"]
    assert "val/loss" in lmexp(*misspelt, "init_from=run", "parallel=ddp", "run.dir=tuned", status=2).stderr
    assert [each["step"] for each in read_metrics(lmexp.folder / "tuned")] == [0]


def test_ties_and_values_that_are_not_finite_are_no_better():
    values = [0.2, 0.5, 0.5, math.nan, None, 0.4]
    records = [{"step": step, "piqa/acc": value} for step, value in enumerate(values, 1)]
    assert Ranking("piqa/acc", records).standing() == (2, 4)
    assert Ranking("piqa/acc", records, starts=[0, 6]).standing() == (6, 0)


@pytest.mark.parametrize(
    "change", ["eval.loss.every=null", "data.val_path=null data.val_fraction=0", "run.metric=train/loss"]
)
def test_patience_with_nothing_to_count_is_refused(lmexp, experiment, change):
    assert "eval.loss.every" in lmexp(*experiment, "train.patience=2", *change.split(), status=2).stderr
