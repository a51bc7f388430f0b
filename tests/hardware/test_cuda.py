"""These need a CUDA device, and hold it against the CPU."""

import pytest
import torch

from lmexp.hardware import Auto, Cpu, Cuda
from tests.experiments import SGD, assert_close, assert_identical
from tests.harness import read_metrics


def needs_gpus(count):
    return lambda test: pytest.mark.gpu(
        pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA device(s)")(test)
    )


def test_auto_finds_what_torch_finds(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    for found, kind in ((None, Cpu), (torch.device("cuda"), Cuda)):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available, found=found: found)
        hardware = Auto(devices=2).resolve()
        assert (type(hardware), hardware.devices, hardware.backend) == (kind, 2, kind.default_backend)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_is_refused_where_there_is_none(lmexp):
    assert "hw=cpu" in lmexp("hw=cuda", status=2).stderr


@needs_gpus(1)
def test_one_gpu_trains_the_cpus_model(lmexp, small):
    for hardware in ("cpu", "cuda"):
        lmexp(*small, *SGD, "model.width=64", "train.steps=5", f"hw={hardware}", f"run.dir={hardware}")
    assert_close(lmexp.folder / "cuda", lmexp.folder / "cpu", 1e-4)


@needs_gpus(1)
@pytest.mark.parametrize("precision", ["bf16_mixed", "fp16_mixed"])
def test_a_deterministic_run_resumes_bit_for_bit(lmexp, small, precision):
    tuned = ["hw=cuda", "hw.devices=1", f"precision={precision}", "train.compile=true", "train.deterministic=true"]
    experiment = [*small, *tuned, "model.width=64", "model.dropout=0.1", "train.steps=12"]
    lmexp(*experiment, "run.dir=whole")
    lmexp(*experiment, "run.dir=parts", "train.stop_at=5")
    lmexp("resume", "parts")
    assert_identical(lmexp.folder / "parts", lmexp.folder / "whole")
    losses = read_metrics(lmexp.folder / "whole", "train/loss")
    assert losses[-1] < losses[0] - 0.5


@needs_gpus(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tp", "pipeline", "deepspeed", "deepspeed_pipeline"])
def test_two_gpus_train_the_cpus_model(lmexp, small, layout):
    experiment = [*small, *SGD, "model.width=64", "train.steps=5"]
    lmexp(*experiment, "run.dir=cpu")
    lmexp(*experiment, "hw=cuda", "hw.devices=2", f"parallel={layout}", "run.dir=cuda")
    assert_close(lmexp.folder / "cuda", lmexp.folder / "cpu", 1e-4)
