"""The loop, through the real command."""

import json
import math
import os

import pytest
import torch
import torch.nn.functional as F

from lmexp.config import compose
from lmexp.evals import Loss
from lmexp.models import materialise, starting_weights
from lmexp.run import Run
from tests.experiments import SGD, assert_identical, read_result
from tests.harness import read_checkpoint, read_metrics


@pytest.mark.parametrize("layout", ["parallel=single", pytest.param("parallel=ddp", marks=pytest.mark.full)])
def test_twelve_steps_equal_three_four_and_five(lmexp, small, layout):
    experiment = [*small, layout, "train.steps=12", "model.dropout=0.1", "eval.loss.every=3"]
    lmexp(*experiment, "run.dir=whole")
    lmexp(*experiment, "run.dir=parts", "train.stop_at=3")
    assert read_result(lmexp.folder / "parts")["status"] == "stopped"
    lmexp(*experiment, "run.dir=parts", "train.stop_at=7")
    (lmexp.folder / "parts").rename(lmexp.folder / "moved, [here]")
    lmexp("resume", "moved, [here]")
    assert read_metrics(lmexp.folder / "whole", "epoch")[-1] > 1
    assert_identical(lmexp.folder / "moved, [here]", lmexp.folder / "whole")
    assert "already finished" in lmexp(*experiment, "run.dir=whole").output


@pytest.mark.parametrize("layout", ["train.micro_batch_size=8", "train.micro_batch_size=1", "parallel=ddp"])
def test_a_step_equals_plain_torch(lmexp, small, layout):
    experiment = [*small, *SGD, "train.steps=1", "schedule=constant", "schedule.warmup_steps=0"]
    rows = lmexp("data", *experiment, "--step", 1, "--json").json["rows"]
    input_ids, targets, positions = (
        torch.tensor([row[key] for row in rows]) for key in ("input_ids", "targets", "positions")
    )
    assert len(set((targets != -100).sum(1).tolist())) > 2, "the masks must be uneven"
    model = Run(compose(experiment)).model
    materialise(model, starting_weights(model, seed=0))
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    loss = F.cross_entropy(model(input_ids, positions).flatten(0, 1), targets.flatten())
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    torch.optim.SGD(model.parameters(), lr=0.3).step()

    lmexp(*experiment, layout, "run.dir=run")
    (record,) = read_metrics(lmexp.folder / "run")
    assert (record["train/loss"], record["train/grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert record["targets"] == (targets != -100).sum()
    trained = read_checkpoint(lmexp.folder / "run")
    update = torch.cat([(weight.detach() - before[name]).flatten() for name, weight in model.named_parameters()])
    ours = torch.cat([(trained[name] - before[name]).flatten() for name in before])
    assert ours.dist(update) < 1e-5 * update.norm()


@pytest.mark.full
@pytest.mark.parametrize("precision", ["bf16_mixed", "bf16", "fp16_mixed"])
def test_each_precision_learns_and_resumes(lmexp, small, precision):
    experiment = [*small, f"precision={precision}", "train.steps=12"]
    lmexp(*experiment, "run.dir=whole")
    lmexp(*experiment, "run.dir=parts", "train.stop_at=5")
    lmexp("resume", "parts")
    assert_identical(lmexp.folder / "parts", lmexp.folder / "whole")
    assert read_result(lmexp.folder / "whole")["metrics"]["val/loss"] < math.log(257) - 0.8
    dtypes = {weight.dtype for weight in read_checkpoint(lmexp.folder / "whole").values()}
    assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float32}


def test_evaluating_logging_and_profiling_leave_the_curve_alone(lmexp, small):
    experiment = [*small, "train.steps=7", "model.dropout=0.1"]
    lmexp(*experiment, "run.dir=plain", "eval=none")
    lmexp(*experiment, "run.dir=busy", "eval.loss.every=3", "train.log_every=2", "profile.enabled=true")
    plain, busy = read_metrics(lmexp.folder / "plain"), read_metrics(lmexp.folder / "busy")
    assert [record["step"] for record in busy] == [2, 3, 4, 6, 7]
    assert [record["step"] for record in busy if "val/loss" in record] == [3, 6, 7]
    assert all(plain[record["step"] - 1].items() <= record.items() for record in busy)
    (trace,) = (lmexp.folder / "busy" / "profile").iterdir()
    steps = {event["name"] for event in json.loads(trace.read_text())["traceEvents"] if "ProfilerStep" in event["name"]}
    assert steps == {"ProfilerStep#3", "ProfilerStep#4", "ProfilerStep#5"}


def test_divergence_ends_the_run_and_keeps_a_good_checkpoint(lmexp, small):
    wild = ["optimizer=sgd", "optimizer.lr=1e12", "train.clip_norm=null", "checkpoint.every=1", "checkpoint.keep=1"]
    command = [*small, *wild, "train.steps=30", "parallel=ddp", "run.dir=run"]
    assert "diverged" in lmexp(*command, status=1).stderr
    result = read_result(lmexp.folder / "run")
    assert (result["status"], result["metrics"]["train/skipped_steps"]) == ("diverged", 5)
    assert all(weight.isfinite().all() for weight in read_checkpoint(lmexp.folder / "run").values())
    assert (lmexp.folder / "run" / "checkpoints" / f"step_{result['step'] - 5}").is_dir()
    assert "already diverged" in lmexp(*command, status=1).output


def test_the_closing_words_suit_a_single_step_on_your_own_data(lmexp, small):
    output = lmexp(*small, "train.steps=1", "run.dir=run").stdout
    assert "1 step of 8 x 16" in output and "Finished 1 step." in output
    assert "lmexp fork run train.steps=2" in output and "YOUR_FILE" not in output


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    [
        [],
        ["parallel=fsdp"],
        ["parallel=ddp", "sync=diloco", "sync.diloco.every=5"],
    ],
    ids=["single", "fsdp", "diloco"],
)
def test_a_bad_row_that_one_rank_meets_saves_the_step_before_it(lmexp, small, layout):
    path = lmexp.folder / "stream.jsonl"
    lines = [json.dumps({"text": f"document {number:06}"}) for number in range(600)]  # each is one row
    lines[300 + 4 * 40 + 2] = lines[0][:-1] + " "  # the second reader, which gives 4 rows a step, needs it for step 41
    path.write_text("\n".join(lines) + "\n")
    stream = [f"data.path={path}", "data.streaming=true", "data.shards=2", "data.shuffle_buffer=1"]
    experiment = [*small, *layout, *stream, "data.val_fraction=0", "eval=none", "train.steps=50"]
    output = lmexp(*experiment, "run.dir=run", status=2).output
    assert output.count("stream.jsonl:463: this is not valid JSON") == output.count("Saved step 40 first") == 1
    lmexp(*experiment, "run.dir=reference", "train.stop_at=40")
    assert_identical(lmexp.folder / "run", lmexp.folder / "reference")


class LossThatFailsOnOneRank(Loss):
    def __call__(self, score):
        metrics = super().__call__(score)
        if os.environ.get("FAILING_RANK") == os.environ["RANK"]:
            raise ZeroDivisionError("a bug in an eval")
        return metrics | super().__call__(score)


@pytest.mark.full
def test_an_eval_that_fails_on_one_rank_loses_no_step(lmexp, small):
    evals = ["eval.loss.every=3", f"eval.loss._target_={__name__}.LossThatFailsOnOneRank"]
    experiment = [*small, *evals, "parallel=ddp", "train.steps=5"]
    output = lmexp(*experiment, "run.dir=run", status=1, env={"FAILING_RANK": "1"}).output
    assert output.count("ZeroDivisionError: a bug in an eval") == output.count("Saved step 3 first") == 1
    lmexp("resume", "run")
    lmexp(*experiment, "run.dir=reference")
    assert_identical(lmexp.folder / "run", lmexp.folder / "reference")


@pytest.mark.full
def test_the_first_run_reaches_three_bits_per_byte(lmexp):
    output = lmexp().stdout
    (run,) = (lmexp.folder / "runs").iterdir()
    assert read_result(run)["metrics"]["val/bits_per_byte"] < 3
    assert "Sample:" in output and "lmexp generate runs/" in output
