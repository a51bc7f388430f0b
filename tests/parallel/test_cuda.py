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
from lmexp.shards import local
from lmexp.sync.partition import Partition
from tests.experiments import SGD, assert_close, assert_identical
from tests.parallel.deepspeed.training import assert_same_state, lr_factor, train_plainly
from tests.parallel.meta_device import apart
from tests.parallel.test_own_parts import STEPS, OwnGroups, Routing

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
    monkeypatch.setattr("lmexp.sync.partition.region", lambda weight: (slice(8, 40), slice(16, 32)))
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
