"""Every seam at once, through the real command, against a plain torch script."""

from pathlib import Path

import numpy as np
import pytest
import torch

from lmexp.config import compose
from lmexp.data.order import row_at
from lmexp.run import Run
from lmexp.run.start import find_start
from tests.experiments import assert_identical
from tests.harness import Command, read_checkpoint, read_metrics
from tests.parallel.cases import LAYOUTS
from tests.seams import reference

HERE = str(Path(__file__).parent)
SIZES = [4, 4, 12, 12, 8, 8]  # of the steps
PARTS = [
    *("model.attention._target_=ideas.GatedAttention", "model.mlp._target_=ideas.mlp"),
    *("model.block._target_=ideas.ScaledBlock", "model.norm._target_=ideas.Tanh", "model.tie_embeddings=true"),
]
TRAINING = [
    *("objective._target_=ideas.Smoothed", "train.ema_decay=0.75", "train.skip_steps=[4]", "train.skip_spikes=6"),
    *("optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.9", "optimizer.weight_decay=0.1"),
    *("schedule=constant", "schedule.warmup_steps=0", "train.clip_norm=0.3", "train.steps=6", "eval.loss.every=1"),
    "train.param_groups=[{match:blocks.*.mlp.*,lr_scale:0.5,weight_decay:0.3},{match:blocks.2.*,lr_scale:2}]",
    "train.freeze=['blocks.1.attention.[qk].*',blocks.0.mlp.second.weight]",
    "train.batch_ramp=[{until:2,batch_size:4},{until:4,batch_size:12}]",
]
MONITORS = [
    *("monitor=[gradients,weights,activations,samples]", "monitor.signs._target_=ideas.Signs"),
    *(f"monitor.{name}.every=1" for name in ("gradients", "weights", "activations", "signs")),
    *("monitor.samples.every=3", "monitor.samples.max_tokens=3"),
]


@pytest.fixture(scope="module")
def experiment(small):
    return ["--config-dir", HERE, *small, *PARTS, *TRAINING]


@pytest.fixture(scope="module")
def expected(experiment):
    """lmexp supplies only the rows and the first weights, which other tests cover."""
    run = Run(compose(experiment[2:], [HERE]))
    initial = find_start(run, None).initial_weight

    def batch(rows):
        columns = [torch.from_numpy(np.stack([row[column] for row in rows])) for column in range(3)]
        return *columns, torch.arange(run.seq_len) < torch.tensor([row.tokens for row in rows])[:, None]

    rows = iter(row_at(run.dataset.train, count, seed=0) for count in range(sum(SIZES)))
    steps = [batch([next(rows) for _ in range(size)]) for size in SIZES]
    assert len({int((targets != -100).sum()) for targets in steps[-1][1]}) > 2, "the masks must be uneven"
    weights = {name: initial(name) for name in run.model.parameter_shapes()}
    return reference.train(weights, steps, batch(run.dataset.validation))


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, experiment):
    lmexp = Command(tmp_path_factory.mktemp("one_process"))
    lmexp(*experiment, *MONITORS, "run.dir=run")
    return lmexp.folder / "run"


def assert_as_expected(run, expected):
    records, weights, average = expected
    for ours, theirs in zip(read_metrics(run), records, strict=True):
        assert ours.keys() >= theirs.keys()
        for key, value in theirs.items():
            # An update is a difference of weights, and so has fewer exact digits than they have.
            assert ours[key] == pytest.approx(value, rel=1e-5, abs=2e-7 if "ratio" in key else 1e-7), (
                ours["step"],
                key,
            )
    saved, saved_average = read_checkpoint(run), read_checkpoint(run, "ema/")
    assert saved.keys() == weights.keys() and saved_average.keys() == weights.keys() - set(reference.FROZEN)
    for ours, theirs in ((saved, weights), (saved_average, average)):
        assert [name for name in ours if ours[name].dist(theirs[name]) > 1e-5 * theirs[name].norm()] == []
    assert not any(name.startswith(reference.FROZEN) for name in read_checkpoint(run, "optimizer/"))
    assert read_metrics(run, "rows") == np.cumsum(SIZES).tolist()
    assert read_metrics(run, "train/skipped_steps") == [0, 0, 0, 1, 1, 1]


def test_one_process_equals_plain_torch(one_process, expected):
    assert min(read_metrics(one_process, "train/grad_norm")) > 0.3, "clipping must be active"
    assert_as_expected(one_process, expected)


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_equals_plain_torch(lmexp, experiment, expected, one_process, layout):
    recompute = f"train.activation_checkpointing={['selective', True][list(LAYOUTS).index(layout) % 2]}"
    done = lmexp(*experiment, *MONITORS, *LAYOUTS[layout].split(), "train.micro_batch_size=2", recompute, "run.dir=run")
    assert "runs whole" not in done.stderr and done.stderr.count("step 4 is skipped") == 1
    assert_as_expected(lmexp.folder / "run", expected)
    assert read_metrics(lmexp.folder / "run", "samples/0") == read_metrics(one_process, "samples/0") != []


@pytest.mark.full
def test_one_run_passes_through_the_layouts(lmexp, experiment, expected):
    lmexp(*experiment, *MONITORS, *LAYOUTS["zero2"].split(), "train.stop_at=1", "run.dir=run")
    for step, layout in enumerate(("tp_fsdp", "zero3", "gpipe", "deepspeed_pipeline_ddp", "ddp"), start=2):
        lmexp("resume", "run", "hw.devices=null", *LAYOUTS[layout].split(), f"train.stop_at={step}")
    assert_as_expected(lmexp.folder / "run", expected)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["fsdp", "zero3"])
def test_monitors_and_a_resume_leave_every_bit_as_it_was(lmexp, experiment, layout):
    noisy = [*experiment, *LAYOUTS[layout].split(), "model.dropout=0.2", "precision=bf16_mixed"]
    lmexp(*noisy, "run.dir=plain")
    lmexp(*noisy, "run.dir=watched", "train.stop_at=3")
    lmexp("resume", "watched", *MONITORS)
    plain, watched = (read_metrics(lmexp.folder / name) for name in ("plain", "watched"))
    assert "grad_norm/blocks.0.scale" in watched[3].keys() - watched[2].keys()
    assert all(ours.items() >= theirs.items() for ours, theirs in zip(watched, plain, strict=True))
    (lmexp.folder / "watched" / "metrics.jsonl").write_bytes((lmexp.folder / "plain" / "metrics.jsonl").read_bytes())
    assert_identical(lmexp.folder / "watched", lmexp.folder / "plain")


@pytest.mark.full
def test_compiled_and_recomputed_blocks_count_each_value_once(lmexp, experiment, expected):
    tuning = ["train.compile=true", "train.activation_checkpointing=true", "train.micro_batch_size=2"]
    lmexp(*experiment, *MONITORS, *tuning, "run.dir=run")
    assert_as_expected(lmexp.folder / "run", expected)


@pytest.mark.full
def test_auxiliary_losses_carry_the_loss_scale(lmexp, experiment, expected):
    lmexp(*experiment, *MONITORS, "precision=fp16_mixed", "train.stop_at=1", "run.dir=run")
    (record,) = read_metrics(lmexp.folder / "run")
    for key in ("train/grad_norm", "train/sparsity", "train/right", "grad_norm/blocks.2.mlp.first.bias"):
        assert record[key] == pytest.approx(expected[0][0][key], rel=5e-3)


@pytest.mark.full
def test_verify_covers_it_all(lmexp, experiment):
    cases = ["--only=tp", "--only=deepspeed_pipeline", "--only=resume_fsdp_as_single"]
    report = lmexp("verify", *experiment, *MONITORS, *cases, "--json").json
    assert [case["status"] for case in report["cases"].values()] == ["ok"] * 3 and report["leaks"] == []
