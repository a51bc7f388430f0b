"""The hardware chooses the micro-batch and whether to compile, unless the user has."""

import pytest

from lmexp.commands.plan import run_without_downloads
from lmexp.config import compose
from lmexp.plan.workload import USABLE_SHARE
from lmexp.run import Run
from tests.experiments import SGD, assert_close
from tests.launch import faults

LLAMA = ["plan", "model=llama_470m", "data=c4", "data.seq_len=2048", "optimizer=adamw", "train.batch_size=96"]


def test_the_micro_batch_is_the_largest_that_fits(lmexp):
    command = [*LLAMA, "hw=cuda", "hw.devices=2", "hw.memory_gb=40", "--json"]
    chosen = lmexp(*command).json
    larger = min(size for size in range(chosen["micro_batch_size"] + 1, 49) if 48 % size == 0)
    done = lmexp(*command, f"train.micro_batch_size={larger}")
    asked = done.json
    assert (
        chosen["fits"]
        and not asked["fits"]
        and f"add train.micro_batch_size={chosen['micro_batch_size']}" in done.stderr
    )
    assert chosen["bytes_per_device"] <= USABLE_SHARE * 40e9 < asked["bytes_per_device"]
    assert asked["micro_batch_size"] == larger


@pytest.mark.parametrize(
    ("overrides", "chosen"),
    [
        ("hw.memory_gb=141", False),
        ("hw.memory_gb=80", "selective"),
        ("hw.memory_gb=48", True),
        ("hw.memory_gb=80 train.activation_checkpointing=false", False),
    ],
)
def test_a_gpu_recomputes_as_little_as_lets_one_row_fit(overrides, chosen):
    job = ["model=llama3_8b", "data.seq_len=8192", "optimizer=adamw", "parallel=fsdp", "hw=cuda", "hw.devices=8"]
    assert run_without_downloads(compose([*job, *overrides.split()])).dims.recomputation == chosen


@pytest.mark.parametrize(
    ("overrides", "compiles"), [("hw=cuda", True), ("hw=cuda train.compile=false", False), ("hw=cpu", False)]
)
def test_a_gpu_compiles_by_default(lmexp, overrides, compiles):
    assert lmexp(*LLAMA, *overrides.split(), "--json").json["compile"] is compiles


@pytest.mark.parametrize("layout", ["fsdp", pytest.param("deepspeed", marks=pytest.mark.full)])
def test_a_chosen_micro_batch_trains_the_same_model(lmexp, small, layout):
    experiment = [*small, *SGD, "train.steps=2"]
    lmexp(*experiment, "run.dir=whole")
    assert "4 x 1 rows" in lmexp(*experiment, f"parallel={layout}", "hw.memory_gb=1e-6", "run.dir=tight").stdout
    assert_close(lmexp.folder / "tight", lmexp.folder / "whole", 1e-5)


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ("train.batch_size=9", "add train.micro_batch_size=3"),
        ("train.micro_batch_size=1", "add train.activation_checkpointing=true"),
        ("train.micro_batch_size=1 train.activation_checkpointing=true", "add parallel=fsdp"),
    ],
)
def test_running_out_of_memory_names_the_next_override(lmexp, small, overrides, advice):
    done = lmexp(*faults.overrides(small), *overrides.split(), env={"FAULT": "step1:0:allocate"}, status=1)
    assert advice in done.stderr and "Traceback" not in done.stderr


def test_muon_trains_under_fsdp_on_one_rank(lmexp, small):
    """As on a single GPU, where fsdp serves to offload."""
    lmexp(*small, "train.steps=2", "run.dir=plain")
    lmexp(*small, "train.steps=2", "parallel=fsdp", "parallel.offload=true", "hw.devices=1", "run.dir=offloaded")
    assert_close(lmexp.folder / "offloaded", lmexp.folder / "plain", 1e-5)


@pytest.mark.parametrize(
    ("override", "keeps"),
    [("seed=0", True), ("hw.memory_gb=64", False), ("parallel=fsdp", False), ("train.micro_batch_size=1", False)],
)
def test_a_large_model_keeps_freed_memory_unless_memory_seems_short(small, override, keeps):
    large = ["model.width=1024", "model.heads=16", "model.layers=10", "train.batch_size=16", "data.seq_len=64"]
    run = Run(compose([*small, *large, "model.mlp_width=2816", "hw=cpu", override]))
    needed = run.workload.bytes_if_speed_comes_first(run.dims)
    assert needed > 8 * run.blueprint.parameter_count if keeps else needed is None
