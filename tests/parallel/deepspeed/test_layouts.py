"""What the layouts settle or refuse before launch."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

from lmexp.errors import UserError
from lmexp.optim import Muon
from lmexp.parallel.deepspeed import DeepSpeed, DeepSpeedPipeline
from tests.parallel.deepspeed.training import Experiment

pytestmark = pytest.mark.full

MUON = Experiment(partial(Muon))
FIRST_BLOCK = [name for name, _ in Experiment().model().named_parameters() if name.startswith("blocks.0.")]


@pytest.mark.parametrize(("layout", "usual"), [(DeepSpeed, 2), (DeepSpeedPipeline, 1)])
def test_the_default_stage_suits_the_optimizer(layout, usual):
    with_sgd, with_muon = layout(), layout()
    assert with_sgd.arrange(Experiment().spec(), 4).zero_stage == usual
    assert with_sgd.notes == []
    assert with_muon.arrange(MUON.spec(), 4).zero_stage == 0
    assert "optimizer=adamw" in with_muon.notes[0]


def test_ranks_left_over_from_the_stages_are_data_parallel():
    dims = DeepSpeedPipeline([1, 2]).arrange(Experiment(micro_batch_size=None).spec(), 4)
    assert dims.stages == (range(1), range(1, 3))
    assert (dims.dp_size, dims.micro_batch_size, dims.micro_batches) == (2, 2, 2)


@pytest.mark.parametrize(
    ("layout", "experiment", "message"),
    [
        (partial(DeepSpeed, 1), MUON, "Muon needs them whole: use optimizer=adamw"),
        (partial(DeepSpeed, offload=True), MUON, "optimizer=adamw"),
        (partial(DeepSpeedPipeline, 2, 1), MUON, "optimizer=adamw"),
        (partial(DeepSpeedPipeline, 2, 2), Experiment(), "parallel.zero_stage=2, but .* only ZeRO 0 or 1"),
        (partial(DeepSpeedPipeline, 1), Experiment(), "no pipeline.*parallel=deepspeed"),
        (partial(DeepSpeedPipeline, 3), Experiment(), "multiple of 3 processes.*hw.devices=3"),
        (partial(DeepSpeed, 0, True), Experiment(), "parallel.zero_stage=1"),
        (partial(DeepSpeed, 2, True), Experiment(precision="bf16"), "precision=bf16_mixed"),
        (
            partial(DeepSpeedPipeline, [1, 2]),
            Experiment(frozen=("embedding.tokens.weight", *FIRST_BLOCK)),
            "weights to train on every stage",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(layout, experiment, message):
    with pytest.raises(UserError, match=message):
        layout().arrange(experiment.spec(), 2)


def test_replicas_and_quantized_models_are_refused():
    spec = Experiment().spec()
    with pytest.raises(UserError, match="sync=none"):
        DeepSpeed().arrange(replace(spec, replicas=2), 2)
    spec.model.quantized = True
    with pytest.raises(UserError, match="quantize=none"):
        DeepSpeed().arrange(spec, 2)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(UserError, match=r"lmexp\[deepspeed\]"):
        DeepSpeed()


def test_the_library_loads_only_when_used():
    code = "import sys, lmexp.parallel.deepspeed; assert 'deepspeed' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
