"""Finding and choosing devices, which needs none."""

import os
from types import SimpleNamespace

import pytest
import torch

from lmexp.config import compose
from lmexp.errors import UserError
from lmexp.hardware import Auto, Cpu, Cuda
from lmexp.run import Run
from lmexp.run.training import find_own_start, start_strategy


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1"})


def pretend_gpus(monkeypatch, count):
    """Gives the list to which each chosen device is added."""
    chosen = []
    monkeypatch.setattr(Cuda, "module", SimpleNamespace(device_count=lambda: count, set_device=chosen.append))
    return chosen


@pytest.mark.parametrize(("found", "kind"), [(None, Cpu), (torch.device("cuda"), Cuda)])
def test_auto_sets_the_environment_and_then_asks_torch(monkeypatch, found, kind):
    def current_accelerator(check_available):
        assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
        return found

    monkeypatch.setattr(torch.accelerator, "current_accelerator", current_accelerator)
    hardware = Auto(devices=2).resolve()
    assert (type(hardware), hardware.devices, hardware.backend) == (kind, 2, kind.default_backend)


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_users_allocator_settings_hold(name):
    os.environ[name] = "max_split_size_mb:64"
    Cuda().resolve()
    assert {key for key in os.environ if "ALLOC" in key} == {name} and os.environ[name] == "max_split_size_mb:64"


@pytest.mark.parametrize(("present", "device_ids", "index"), [(4, None, 1), (4, [3, 2], 2), (1, None, 0)])
def test_the_second_rank_takes_its_device(monkeypatch, present, device_ids, index):
    chosen = pretend_gpus(monkeypatch, present)
    hardware = Cuda(device_ids=device_ids)
    hardware.activate(local_rank=1, local_processes=2)
    assert (chosen, hardware.device) == ([index], torch.device("cuda", index))


def test_every_rank_refuses_a_launch_of_too_many(monkeypatch):
    pretend_gpus(monkeypatch, 2)
    with pytest.raises(UserError, match="2 devices for 4 processes"):
        Cuda().activate(local_rank=0, local_processes=4)


def test_deepspeeds_launcher_may_not_take_other_devices_than_ours(monkeypatch):
    pretend_gpus(monkeypatch, 4)
    Cuda(launcher="deepspeed").require(2, compile=False)
    with pytest.raises(UserError, match="and not 2, 3"):
        Cuda(launcher="deepspeed", device_ids=[2, 3]).require(2, compile=False)
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
    Cuda().require(2, compile=False)
    with pytest.raises(UserError, match="and not 4, 5"):
        Cuda(launcher="deepspeed").require(2, compile=False)


@pytest.mark.full
@pytest.mark.parametrize("deterministic", [False, True])
def test_only_a_deterministic_run_sets_the_cublas_workspace_which_slows_each_product(monkeypatch, small, deterministic):
    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda mode: None)
    Cuda().resolve().activate()
    run = Run(compose([*small, f"train.deterministic={deterministic}"]))
    start_strategy(run, find_own_start(run, None))
    assert ("CUBLAS_WORKSPACE_CONFIG" in os.environ) == deterministic
