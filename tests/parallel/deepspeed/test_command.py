"""Through the real command."""

import pytest

from tests.harness import read_metrics

pytestmark = pytest.mark.full


@pytest.fixture
def tiny(real_data):
    data = ["data=text", f"data.path={real_data}/text/tinyshakespeare.txt", "data.seq_len=16"]
    model = ["model.width=32", "model.layers=2", "model.heads=2"]
    return [*data, *model, "train.steps=2", "eval.loss.limit=4", "run.sample_tokens=0", "run.dir=run"]


@pytest.mark.parametrize(
    "layout",
    [
        ["parallel=deepspeed"],
        ["parallel=deepspeed_pipeline", "train.micro_batch_size=16"],
    ],
)
def test_the_default_optimizer_trains_quietly(lmexp, tiny, tmp_path, layout):
    done = lmexp(*tiny, *layout)
    assert read_metrics(tmp_path / "run", "step") == [1, 2]
    assert "ZeRO stage 0, since Muon" in done.output
    assert not any(noise in done.output for noise in ("[WARNING]", "[INFO]", "Warning", "SEED_LAYERS"))


def test_a_run_keeps_its_deepspeed_file(lmexp, tiny, tmp_path, real_data):
    file = tmp_path / "mine.json"
    file.write_bytes((real_data / "deepspeed" / "hf_accelerate_zero3.json").read_bytes())
    overrides = [*tiny, "parallel=deepspeed", "parallel.config=mine.json", "optimizer=adamw"]
    refused = lmexp(*overrides, "train.micro_batch_size=4", status=2)
    assert "mine.json has gradient_accumulation_steps = 1, but" in refused.output

    first = lmexp(*overrides, "train.stop_at=1")
    assert "the optimizer section is replaced" in first.output
    file.unlink()
    assert "the scheduler section is replaced" in lmexp("resume", "run").output
    assert read_metrics(tmp_path / "run", "step") == [1, 2]
