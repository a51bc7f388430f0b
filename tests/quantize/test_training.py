"""The real command on real text."""

import pytest
import torch

from tests.harness import read_checkpoint, read_metrics

pytestmark = pytest.mark.full

INT8_WEIGHTS = ["quantize=int8_weights", "quantize.head=true", "optimizer=adamw_4bit"]


@pytest.fixture
def experiment(real_data):
    data = ["data=text", f"data.path={real_data}/text/tinyshakespeare.txt", "data.seq_len=16"]
    model = ["model.width=64", "model.layers=2", "model.heads=2", "model.vocab_size=260"]
    return [*data, *model, "train.steps=6", "train.batch_size=4", "eval.loss.limit=8", "run.sample_tokens=0", "hw=cpu"]


def assert_same_curve(run, reference, tolerance):
    for metric in ("train/loss", "val/loss"):
        assert read_metrics(run, metric) == pytest.approx(read_metrics(reference, metric), rel=tolerance)
    assert read_metrics(run, "train/loss")[-1] < read_metrics(run, "train/loss")[0] - 0.2


@pytest.mark.parametrize(
    "method",
    [
        [*INT8_WEIGHTS, "precision=bf16", "parallel=fsdp"],
        ["quantize=int8_mixed", "quantize.stochastic=true", "optimizer=adamw_bf16_sr", "parallel=ddp"],
        ["quantize=bitnet", "quantize.input_norms=true", "optimizer=adamw_8bit"],
        [*INT8_WEIGHTS, "quantize.activations=stochastic", "parallel=ddp"],
    ],
)
def test_a_stop_resumes_bit_for_bit(lmexp, tmp_path, experiment, method):
    lmexp(*experiment, *method, "run.dir=whole")
    lmexp(*experiment, *method, "run.dir=parts", "train.stop_at=3")
    lmexp("resume", "parts")
    whole, parts = (read_checkpoint(tmp_path / run, "") for run in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    assert read_metrics(tmp_path / "parts") == read_metrics(tmp_path / "whole")


@pytest.mark.parametrize(
    "method",
    [
        [*INT8_WEIGHTS, "optimizer=adamw_8bit"],
        # In fp32, since bf16's rounding differs between layouts and flips ternary values.
        ["quantize=bitnet", "quantize.input_norms=true", "precision=fp32"],
        ["quantize=int8_mixed", "quantize.head=true", "model.tie_embeddings=true"],
    ],
)
def test_a_run_moves_between_layouts(lmexp, tmp_path, experiment, method):
    lmexp(*experiment, *method, "run.dir=single")
    lmexp(*experiment, *method, "run.dir=moved", "parallel=fsdp", "train.stop_at=2")
    lmexp("resume", "moved", "parallel=ddp", "train.stop_at=4")
    lmexp("resume", "moved", "parallel=pipeline")
    assert_same_curve(tmp_path / "moved", tmp_path / "single", 0.005)


def test_a_checkpoint_of_int8_weights_scores_as_the_run_did(lmexp, tmp_path, experiment):
    lmexp(*experiment, *INT8_WEIGHTS, "precision=fp32", "run.dir=run", "run.sample_tokens=5")
    scored = lmexp("eval", "run", "eval=loss", "eval.loss.limit=8", "--json").json
    assert scored["val/loss"] == pytest.approx(read_metrics(tmp_path / "run", "val/loss")[-1], rel=1e-6)


def test_modes_sweep_from_the_same_weights_with_the_default_optimizer(lmexp, tmp_path, experiment):
    lmexp("-m", *experiment, "quantize=none,int8_mixed,bitnet", "optimizer.lr=0", "run.dir=sweep")
    runs = [config.parent for config in tmp_path.glob("sweep/*/config.yaml")]
    assert len({read_metrics(run, "train/loss")[0] for run in runs}) == 3
    first, *others = (read_checkpoint(run)["blocks.1.mlp.up.weight"] for run in runs)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    "method", [["quantize=int8_mixed", "quantize.stochastic=true"], ["quantize=bitnet"], INT8_WEIGHTS]
)
def test_compiled_and_recomputed_blocks_train_alike(lmexp, tmp_path, experiment, method):
    tuned = ["train.compile=true", "train.activation_checkpointing=true", "parallel=fsdp"]
    lmexp(*experiment, *method, "run.dir=eager")
    lmexp(*experiment, *method, *tuned, "run.dir=tuned")
    assert_same_curve(tmp_path / "tuned", tmp_path / "eager", 0.01)


@pytest.mark.parametrize(
    ("method", "fix"),
    [
        (["quantize=int8_weights"], "optimizer=adamw_bf16_sr"),
        ([*INT8_WEIGHTS, "sync=diloco"], "sync=none"),
        (["optimizer=adamw_bf16_sr", "precision=fp32"], "precision=bf16"),
    ],
)
def test_a_pair_that_cannot_work_names_the_fix(lmexp, experiment, method, fix):
    assert fix in lmexp(*experiment, *method, status=2).output
