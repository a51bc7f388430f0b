"""The same overrides train the same model, whoever starts the ranks."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lmexp.store import RunFolder
from tests.experiments import assert_identical, wait_for_step, wait_until
from tests.harness import Command, free_port
from tests.launch import faults

BIN = Path(sys.executable).parent
pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def experiment(small):
    return [*small, "parallel=fsdp", "train.steps=3", "model.dropout=0.1"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory, experiment):
    lmexp = Command(tmp_path_factory.mktemp("reference"))
    lmexp(*experiment, "run.dir=run")
    return lmexp.folder / "run"


def only_run(folder):
    (run,) = (folder / "runs").iterdir()
    return run


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_under_an_outside_launcher(tmp_path, experiment, reference, launcher):
    meeting = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    options = {"torchrun": ["--nproc-per-node=2", "-m"], "deepspeed": ["--num_accelerators=2", "--module"]}
    command = [BIN / launcher, *meeting, *options[launcher], "lmexp", *experiment]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Finished 3 steps") == 1
    assert_identical(only_run(tmp_path), reference)


def test_torchruns_restart_goes_on_in_the_same_folder(lmexp, small):
    experiment = [*faults.overrides(small), "parallel=fsdp", "train.steps=12"]
    torchrun = [BIN / "torchrun", "--master_addr=127.0.0.1", f"--master_port={free_port()}", "--nproc-per-node=2"]
    lmexp.spawn(*experiment, through=[*torchrun, "--max-restarts=1"], env={"FAULT": "step10:1:SIGKILL"}).wait()
    (resume,) = RunFolder(only_run(lmexp.folder)).provenance["resumes"]
    assert resume["step"] in (4, 8)
    lmexp(*experiment, "run.dir=whole")
    assert_identical(only_run(lmexp.folder), lmexp.folder / "whole")


def test_starting_workers_with_deepspeeds_launcher(lmexp, experiment, reference):
    lmexp(*experiment, "hw.launcher=deepspeed")
    assert_identical(only_run(lmexp.folder), reference)


def test_inside_srun(lmexp, experiment, reference):
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_NNODES": "1"}
    tasks = [
        # Rank 0's config is everyone's.
        lmexp.start(*experiment, f"seed={rank}", env=step | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)})
        for rank in range(2)
    ]
    for task in tasks:
        task.wait()
    assert_identical(only_run(lmexp.folder), reference)


def test_a_batch_script_is_not_a_rank(lmexp, experiment, reference):
    lmexp(*experiment, env={"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"})
    assert_identical(only_run(lmexp.folder), reference)


def test_two_nodes_equal_one_node_with_two_processes(lmexp, experiment, reference):
    for _ in ("trains", "finds it finished"):
        cluster = ["hw.nodes=2", "hw.devices=1", "hw.master_addr=127.0.0.1", f"hw.master_port={free_port()}"]
        nodes = [
            lmexp.start(*experiment, *cluster, f"hw.node_rank={node}", "run.dir=run", env={"GLOO_SOCKET_IFNAME": "lo"})
            for node in range(2)
        ]
        outputs = [node.wait().stdout for node in nodes]
        assert outputs[0] and not outputs[1]
    assert_identical(lmexp.folder / "run", reference)


def test_two_runs_share_a_machine_and_listen_on_loopback_only(lmexp, small):
    runs = {name: lmexp.start(*small, "parallel=ddp", "train.steps=1e6", f"run.dir={name}") for name in "ab"}
    addresses = set()
    for name, run in runs.items():
        wait_for_step(lmexp.folder / name, 1)
        for process in [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]:
            addresses |= {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    second_writer = lmexp("resume", "a", status=2)
    for run in runs.values():
        run.process.terminate()
        run.wait(143)
    assert addresses == {"127.0.0.1"}
    assert "Another process is writing" in second_writer.stderr


def test_a_node_that_waits_for_another_still_obeys_a_signal(lmexp, experiment):
    port = free_port()
    node = lmexp.start(*experiment, "hw.nodes=2", "hw.master_addr=127.0.0.1", f"hw.master_port={port}")
    wait_until(lambda: any(each.laddr.port == port for each in psutil.Process(node.pid).net_connections()))
    node.process.terminate()
    node.wait(143)


def test_a_signal_reaches_workers_that_have_yet_to_start(lmexp, small):
    started = lmexp.start(*small, "parallel=ddp", "hw.launcher=deepspeed", "train.steps=1000", "run.dir=run")
    wait_until(lambda: any("--module" in each.cmdline() for each in psutil.Process(started.pid).children()))
    started.process.terminate()
    assert "Saved step 1 " in started.wait(143).stdout
