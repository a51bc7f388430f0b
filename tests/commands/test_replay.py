import shlex

import pytest
import torch
from torch import nn

from lmexp import load
from lmexp.models import MLP
from tests.experiments import SGD
from tests.harness import Command, read_metrics

WATCHED = ["monitor=[gradients]", "monitor.gradients.every=1"]


class Fragile(MLP):
    """From the fourth update on, one layer's output overflows."""

    def __init__(self, config, layer_index):
        super().__init__(config)
        self.fuse = Fuse() if layer_index == 2 else nn.Identity()

    def forward(self, hidden):
        output = super().forward(hidden)
        return self.fuse(output)


class Fuse(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Parameter(torch.ones(1))  # which weight decay alone halves in each step

    def forward(self, hidden):
        return hidden * torch.where(self.left < 0.2, torch.inf, 1.0) + 0 * self.left


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def run(tmp_path_factory, small):
    lmexp = Command(tmp_path_factory.mktemp("replayed"))
    saves = ["checkpoint.every=3", "checkpoint.keep=9", "train.skip_steps=[2]"]
    lmexp(*small, *SGD, "optimizer.momentum=0.9", *WATCHED, *saves, "train.steps=8", "run.dir=run")
    return lmexp.folder / "run"


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    [
        "parallel=single",
        "parallel=fsdp train.micro_batch_size=2 train.activation_checkpointing=true",
        "parallel=pipeline",
        "parallel=tp",
        "parallel=cp",
        "parallel=deepspeed parallel.zero_stage=3",
        "parallel=deepspeed_pipeline",
    ],
)
def test_a_step_is_repeated_under_any_layout(lmexp, run, layout):
    before, logged = files_of(run), read_metrics(run)[5]
    report = lmexp("replay", run, "--step", 6, *layout.split(), "--json").json
    assert files_of(run) == before and not (lmexp.folder / "runs").exists()
    assert (report["loss"], report["grad_norm"]) == pytest.approx(
        (logged["train/loss"], logged["train/grad_norm"]), rel=1e-5
    )
    norms = {key.removeprefix("grad_norm/"): value for key, value in logged.items() if key.startswith("grad_norm/")}
    assert report["grad_norms"] == pytest.approx(norms, rel=1e-4)
    rows = report["rows"]
    assert sorted(row["row"] for row in rows) == list(range(1, 9))
    assert [row["loss"] for row in rows] == sorted((row["loss"] for row in rows), reverse=True)
    assert sum(row["loss"] * row["targets"] for row in rows) / sum(row["targets"] for row in rows) == pytest.approx(
        report["loss"]
    )
    assert report["first_non_finite"] is None and "activation_rms/blocks.2" in report["metrics"]


def test_each_row_has_its_own_text_and_loss(lmexp, run, small):
    rows = lmexp("replay", run, "--step", 4, "parallel=ddp", "--json").json["rows"]
    data = lmexp("data", *small, "--step", 4, "--json").json["rows"]
    model, tokenizer = load(run, step=3)
    for row in rows:
        ids, targets, positions = (
            torch.tensor([data[row["row"] - 1][key]]) for key in ("input_ids", "targets", "positions")
        )
        assert row["loss"] == pytest.approx(nn.functional.cross_entropy(model(ids, positions)[0], targets[0]).item())
        assert row["text"].startswith(tokenizer.decode(ids[0, :4].tolist()))


@pytest.mark.full
@pytest.mark.parametrize(("step", "how"), [(5, "fork"), (3, "reproduce")])
def test_the_last_line_skips_the_step(lmexp, run, step, how):
    _, *command = shlex.split(lmexp("replay", run, "--step", step).stdout.splitlines()[-1])
    assert command[0] == how
    lmexp(*command, "run.dir=skipped")
    assert read_metrics(lmexp.folder / "skipped", "train/skipped_steps") == [
        (each >= 2) + (each >= step) for each in range(1, 9)
    ]
    assert lmexp("diff", run, "skipped", "--json").json["first_step"] == step + 1


@pytest.mark.full
@pytest.mark.parametrize("layout", ["single", "pipeline"])
def test_a_diverged_run_points_to_the_module(lmexp, small, layout):
    fuse = [
        "optimizer=sgd",
        "optimizer.lr=0.1",
        "schedule=constant",
        "train.param_groups=[{match:'*.left',weight_decay:5}]",
    ]
    part = "model.mlp._target_=tests.commands.test_replay.Fragile"
    done = lmexp(*small, *fuse, part, "train.steps=20", "run.dir=run", status=1)
    _, *command = shlex.split(done.stderr.splitlines()[-1].partition(": ")[2])
    assert command[-2:] == ["--step", "4"]
    report = lmexp(*command, f"parallel={layout}", "--json").json
    assert (report["first_non_finite"], report["loss"]) == ("blocks.2.mlp.fuse", None)
    output = lmexp(*command).output
    assert "skipping will not help" in output and "The largest weight norm" in output


@pytest.mark.full
@pytest.mark.parametrize("overrides", ["sync=diloco sync.replicas=2 sync.diloco.every=3", "experiment=grpo_toy"])
def test_replicas_and_sampled_rows_are_repeated(lmexp, small, overrides):
    base = ["hw=cpu", "precision=fp32", "run.sample_tokens=0"] if "grpo" in overrides else small
    lmexp(*base, *overrides.split(), "train.steps=5", "checkpoint.every=2", "checkpoint.keep=9", "run.dir=run")
    report = lmexp("replay", "run", "--step", 4, "--json").json
    logged = read_metrics(lmexp.folder / "run")[3]
    assert (report["loss"], report["grad_norm"]) == pytest.approx((logged["train/loss"], logged["train/grad_norm"]))
    assert all(row["text"] for row in report["rows"])


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--step 9", "steps 1 to 8"), ("--step 0", "steps 1 to 8"), ("--step 4 optimizer.lr=1", "optimizer.lr: 0.3 -> 1")],
)
def test_refusals(lmexp, run, arguments, message):
    assert message in lmexp("replay", run, *arguments.split(), status=2).output
