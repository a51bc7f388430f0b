"""Every layout trains the model that one process does, through the real command."""

import pytest

from tests.experiments import SGD, assert_close, assert_identical
from tests.harness import read_metrics
from tests.parallel.cases import LAYOUTS

MODELS = {
    "tied": ["model.tie_embeddings=true", "model.qk_norm=true"],
    "untied": ["model.norm=layer", "model.bias=true", "model.positions=learned", "model.activation=gelu"],
}
TEN_STEPS = [*SGD, "train.steps=10", "eval.loss.every=5"]


# seams/test_everything.py ties the embeddings under every layout.
MAIN = [(layout, "tied") for layout in ("ddp", "fsdp", "tp", "1f1b")]
OTHERS = [("pipeline_tp", "tied"), *((layout, "untied") for layout in LAYOUTS)]


@pytest.mark.parametrize(("layout", "model"), MAIN + [pytest.param(*each, marks=pytest.mark.full) for each in OTHERS])
def test_ten_steps_equal_one_process(lmexp, small, one_process, layout, model):
    experiment = [*TEN_STEPS, *MODELS[model]]
    recompute = f"train.activation_checkpointing={model == 'untied'}"
    done = lmexp(*small, *experiment, *LAYOUTS[layout].split(), "train.micro_batch_size=2", recompute, "run.dir=run")
    assert " processes (" in done.stdout
    reference = one_process(*experiment)
    assert min(read_metrics(reference, "train/grad_norm")) > 0.5, "clipping must be active"
    assert_close(lmexp.folder / "run", reference, 1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("optimizer", "tour"),
    [
        ("adamw", "single fsdp zero2 gpipe deepspeed_pipeline zero3 ddp4 single"),
        ("muon", "single fsdp tp_fsdp gpipe hsdp pipeline_fsdp ddp4 tp single"),
    ],
)
def test_one_run_passes_through_the_layouts(lmexp, small, one_process, optimizer, tour):
    layouts = LAYOUTS | {"single": "parallel=single", "ddp4": "parallel=ddp hw.devices=4"}
    first, *others = (layouts[name].split() for name in tour.split())
    experiment = [f"optimizer={optimizer}", f"train.steps={2 * len(others) + 2}", "model.tie_embeddings=true"]
    lmexp(*small, *experiment, *first, "train.stop_at=2", "run.dir=run")
    for leg, layout in enumerate(others, start=2):
        lmexp("resume", "run", "hw.devices=null", *layout, f"train.stop_at={2 * leg}")
    assert_close(lmexp.folder / "run", one_process(*experiment), 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["pipeline_fsdp", "tp_ddp"])
def test_resume_with_dropout_repeats_every_bit(lmexp, small, layout):
    experiment = [*small, *LAYOUTS[layout].split(), "model.dropout=0.2", "precision=bf16_mixed", "train.steps=4"]
    lmexp(*experiment, "run.dir=whole")
    lmexp(*experiment, "run.dir=parts", "train.stop_at=2")
    lmexp("resume", "parts")
    assert_identical(lmexp.folder / "parts", lmexp.folder / "whole")


@pytest.mark.full
@pytest.mark.parametrize("layout", ["hsdp", "pipeline_ddp", "zero3"])
def test_ranks_without_rows_still_evaluate(lmexp, small, one_process, layout):
    experiment = [*SGD, "train.steps=1", "eval.loss.limit=1"]
    lmexp(*small, *experiment, *LAYOUTS[layout].split(), "run.dir=run")
    assert_close(lmexp.folder / "run", one_process(*experiment), 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["tp_fsdp", "pipeline_fsdp"])
def test_compiled_blocks_train_the_same_model(lmexp, small, one_process, layout):
    experiment = [*TEN_STEPS, *MODELS["tied"]]
    tuning = ["train.compile=true", "train.activation_checkpointing=true"]
    lmexp(*small, *experiment, *LAYOUTS[layout].split(), *tuning, "run.dir=run")
    assert_close(lmexp.folder / "run", one_process(*experiment), 1e-5)
