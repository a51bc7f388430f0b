"""What only a CUDA device shows of the layouts: its streams, its fused kernels and NCCL."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from lmexp.hardware import Cuda
from lmexp.optim import AdamW
from lmexp.parallel import DeepSpeed, Mesh
from lmexp.quantize.fp8 import Fp8, runs_natively
from lmexp.shards import local
from lmexp.sync.sparta import Partition
from tests.experiments import SGD, assert_close, assert_identical
from tests.harness import read_metrics
from tests.models.helpers import decoder
from tests.parallel.cases import MODELS
from tests.parallel.deepspeed.training import assert_same_state, lr_factor, train_plainly
from tests.parallel.meta_device import apart
from tests.parallel.own_parts import STEPS, OwnGroups, Routing

ONE_GPU = ["hw=cuda", "hw.devices=1", "train.compile=false"]

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 CUDA devices")


def test_offloaded_muon_orthogonalises_on_the_gpu(lmexp, small):
    experiment = [*small, *ONE_GPU, "optimizer=muon", "parallel=fsdp", "train.steps=8"]
    lmexp(*experiment, "run.dir=resident")
    lmexp(*experiment, "parallel.offload=true", "profile.enabled=true", "profile.active=1", "run.dir=offloaded")
    assert_close(lmexp.folder / "offloaded", lmexp.folder / "resident", 1e-2)
    (trace,) = (lmexp.folder / "offloaded" / "profile").iterdir()
    events = json.loads(trace.read_text())["traceEvents"]
    launchers = {event["args"].get("External id") for event in events if event.get("cat") == "kernel"}
    products = [event["args"]["External id"] for event in events if event.get("name") == "aten::baddbmm"]
    assert products and launchers.issuperset(products)


@pytest.mark.parametrize("stage", [1, 2])
def test_zero_overlaps_on_its_own_stream_and_resumes_bit_for_bit(lmexp, small, stage):
    experiment = [*small, *SGD, "optimizer.momentum=0.5", "train.steps=6", "train.micro_batch_size=2"]
    zero = [*ONE_GPU, "parallel=deepspeed", f"parallel.zero_stage={stage}", "train.deterministic=true"]
    lmexp(*experiment, "run.dir=cpu")
    lmexp(*experiment, *zero, "run.dir=whole")
    assert_close(lmexp.folder / "whole", lmexp.folder / "cpu", 1e-4)
    lmexp(*experiment, *zero, "run.dir=parts", "train.stop_at=2")
    lmexp("resume", "parts")
    assert_identical(lmexp.folder / "parts", lmexp.folder / "whole")


def weights_trained_on_the_gpu(layout, experiment):
    hardware = Cuda()
    hardware.activate()
    dist.init_process_group(hardware.process_group_backend, store=dist.HashStore(), rank=0, world_size=1)
    spec = replace(experiment.spec(), hardware=hardware)
    strategy = layout.start(spec, layout.arrange(spec, 1), None)
    for step in STEPS:
        strategy.train_step(experiment.batch(step), step, lr_factor(step))
    weights = {name: local(weight).cpu() for name, weight in strategy.state().items() if name.startswith("model/")}
    dist.destroy_process_group()
    return weights


@pytest.mark.parametrize(
    ("layout", "optimizer"),
    [
        (partial(Mesh, zero_stage=3), partial(OwnGroups)),
        (partial(DeepSpeed, 2), partial(AdamW, lr=1e-2, eps=1e-5)),  # fused, over views that are not aligned
        (partial(DeepSpeed, 3), partial(OwnGroups)),
        (partial(DeepSpeed, 3, offload=True), partial(AdamW, lr=1e-2, eps=1e-5)),
    ],
    ids=["fsdp", "zero2", "zero3", "zero3_offload"],
)
def test_unused_parameters_and_own_groups(layout, optimizer):
    experiment = Routing(optimizer)
    expected = {name: value for name, value in train_plainly(experiment, STEPS).state.items() if "model/" in name}
    assert_same_state(apart(weights_trained_on_the_gpu, layout(), experiment), expected, "on the GPU", 1e-4)


def test_sparta_finds_its_entries_of_cut_columns_without_waiting(monkeypatch):
    monkeypatch.setattr("lmexp.sync.sparta.region", lambda weight: (slice(8, 40), slice(16, 32)))
    on_host, on_gpu = (Partition(torch.empty(64, 48, device=device), 7, seed=0) for device in ("cpu", "cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        indices = on_gpu.indices(3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert indices.cpu().equal(on_host.indices(3))


@needs_two
@pytest.mark.parametrize(
    "settings",
    [
        "parallel=deepspeed parallel.zero_stage=3",
        "parallel=fsdp parallel.offload=true optimizer=muon optimizer.lr=0.02",
    ],
)
def test_two_gpus_in_another_order_than_their_ranks(lmexp, small, settings):
    experiment = [*small, *SGD, "train.steps=6", *settings.split()]
    lmexp(*experiment, "run.dir=cpu")
    lmexp(*experiment, "hw=cuda", "hw.device_ids=[1,0]", "run.dir=cuda")
    assert_close(lmexp.folder / "cuda", lmexp.folder / "cpu", 1e-2 if "muon" in settings else 1e-4)


def experiment_for(small, model):
    """Heads of 16, which flex attention needs, and rows of several of its tiles."""
    sizes = ["model.width=64", "model.mlp_width=64", "data.seq_len=384", "train.batch_size=2", "data.val_fraction=0.4"]
    return [*small, *SGD, *MODELS[model].split(), *sizes, "train.steps=4"]


@pytest.mark.parametrize("model", ["row", "bias", "gemma", "olmo"])
def test_experts_and_windows_train_as_on_the_cpu(lmexp, small, model):
    experiment = experiment_for(small, model)
    lmexp(*experiment, "run.dir=cpu")
    lmexp(*experiment, *ONE_GPU, "run.dir=cuda")
    assert_close(lmexp.folder / "cuda", lmexp.folder / "cpu", 1e-3)
    lmexp(*experiment, *ONE_GPU, "precision=bf16_mixed", "train.compile=true", "run.dir=compiled")
    losses = (read_metrics(lmexp.folder / run, "train/loss") for run in ("compiled", "cpu"))
    assert next(losses) == pytest.approx(next(losses), rel=1e-2)


def test_native_fp8_equals_its_emulation():
    model = decoder(width=64, mlp_width=128)
    Fp8().apply(model)
    layer, results = model.get_submodule("blocks.0.mlp.up"), []
    inputs, upstream = torch.randn(50, 64).bfloat16(), torch.randn(50, 128).bfloat16()
    if not runs_natively(inputs.cuda()):
        pytest.skip("row-wise FP8 came with Hopper")
    for device in ("cpu", "cuda"):
        operands = [each.detach().to(device).requires_grad_() for each in (inputs, layer.weight)]
        outputs = layer.mode.project(*operands, True)
        results.append(
            [each.cpu().float() for each in (outputs, *torch.autograd.grad(outputs, operands, upstream.to(device)))]
        )
    assert all(native.dist(emulated) < 0.01 * emulated.norm() for emulated, native in zip(*results, strict=True))


@needs_two
@pytest.mark.parametrize(
    "layout",
    ["parallel=ep", "parallel=fsdp parallel.ep=2", "parallel=cp", "parallel=tp parallel.sequence_parallel=true"],
)
def test_two_gpus_divide_experts_and_rows(lmexp, small, layout):
    experiment = experiment_for(small, "row")
    lmexp(*experiment, "run.dir=cpu")
    lmexp(*experiment, *layout.split(), "hw=cuda", "hw.devices=2", "train.compile=false", "run.dir=cuda")
    assert_close(lmexp.folder / "cuda", lmexp.folder / "cpu", 1e-3)
