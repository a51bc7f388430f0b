"""Reading Slurm's environment, which these tests set by hand."""

import os
import pty
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from lmexp.config import compose
from lmexp.errors import UserError
from lmexp.hardware import Cuda
from lmexp.hardware.host import RankInfo, default_threads
from lmexp.launch import jobs
from lmexp.launch.cluster import find_rank
from lmexp.launch.sweep import submitted_setup


def slurm(**variables):
    step = {"JOB_ID": 7, "JOB_NODELIST": "n[1-2]", "STEP_ID": 0, "NTASKS": 8, "NNODES": 2, "PROCID": 0, "LOCALID": 0}
    return {f"SLURM_{name}": str(value) for name, value in (step | variables).items()}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"PROCID": 5, "LOCALID": 1}, RankInfo(5, 8, 1, 4, 7)),
        ({"STEP_ID": 0xFFFFFFFB}, None),
        ({"STEP_ID": 0xFFFFFFFA}, None),
        ({"STEP_ID": -5}, None),
        ({"PTY_PORT": 4000}, None),
        ({"PTY_PORT": 4000, "TASK_PID": os.getpid()}, RankInfo(0, 8, 0, 4, 7)),
        ({"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "PROCID": 1}, RankInfo(1, 2, 0, 1, 7, whole_node=True)),
        (
            {"NNODES": 3, "STEP_TASKS_PER_NODE": "3(x2),2", "NODEID": 1, "PROCID": 5, "LOCALID": 2},
            RankInfo(5, 8, 2, 3, 7),
        ),
    ],
    ids=["task", "batch", "salloc", "signed", "shell", "srun_in_a_shell", "one_per_node", "uneven"],
)
def test_a_place(monkeypatch, variables, place):
    monkeypatch.setattr(os, "environ", slurm(**variables))
    assert find_rank() == place


@pytest.mark.parametrize(("flags", "is_task"), [("-ic", False), ("-c", True)], ids=["typed", "script"])
def test_on_a_real_terminal_only_what_an_interactive_shell_starts_is_no_task(tmp_path, flags, is_task):
    (tmp_path / "ask.py").write_text("from lmexp.hardware.host import find_task\nraise SystemExit(not find_task())")
    line = f"SLURM_TASK_PID=$$ {sys.executable} {tmp_path}/ask.py; exit $?"
    login = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
    controller, terminal = pty.openpty()
    shell = [sys.executable, "-c", login, "bash", "--norc", flags, line]
    done = subprocess.run(shell, stdin=terminal, env=os.environ | slurm(PTY_PORT=4000), timeout=120)
    os.close(controller)
    os.close(terminal)
    assert done.returncode == (0 if is_task else 1)


@pytest.mark.parametrize(
    ("environment", "allowed", "processes", "threads"),
    [
        ({}, 64, 4, 16),
        (slurm(CPUS_PER_TASK=6, CPUS_ON_NODE=24), 6, 4, 6),
        (slurm(CPUS_PER_TASK=6, CPUS_ON_NODE=24), 64, 4, 6),
        (slurm(CPUS_PER_TASK=6), 6, 4, 6),
        (slurm(CPUS_PER_TASK=24, NTASKS=2), 24, 4, 6),
        (slurm(CPUS_PER_TASK=6, CPUS_ON_NODE=24, STEP_ID=0xFFFFFFFB), 64, 4, 6),
    ],
    ids=["no_slurm", "bound", "unbound", "no_count", "one_task_of_four_workers", "batch"],
)
def test_a_process_gets_its_share_of_its_tasks_cores(monkeypatch, environment, allowed, processes, threads):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(allowed), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    assert default_threads(processes) == threads


def test_one_task_per_node_uses_every_gpu(monkeypatch, small):
    config = compose([*small, "hw=cuda"])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(Cuda, "module", SimpleNamespace(device_count=lambda: 4))
    monkeypatch.setattr(jobs, "devices_asked_for", set())
    monkeypatch.setattr(jobs, "external_rank", lambda: RankInfo(1, 2, 0, 1, 7, whole_node=True))
    assert jobs.local_setup(config).processes == 8


@pytest.mark.parametrize(
    ("overrides", "launcher", "ranks"),
    [
        ("hw=cuda", {"nodes": 2, "tasks_per_node": 8}, 16),
        ("hw=cuda", {"nodes": 2, "gpus_per_node": 4}, 8),
        ("hw=cuda", {"gres": "gpu:h100:4"}, 4),
        ("hw=cuda hw.devices=2", {"nodes": 3, "gpus_per_node": 4}, 6),
        ("hw=cuda parallel=single", {"gpus_per_node": 4}, 1),
        ("hw=cpu", {"nodes": 3, "gpus_per_node": 4}, 3),
    ],
)
def test_a_submitted_job_is_checked_for_the_ranks_that_it_will_have(monkeypatch, overrides, launcher, ranks):
    config = compose(overrides.split())
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert submitted_setup(config, {"nodes": 1, "tasks_per_node": 1} | launcher).processes == ranks


def test_a_submitted_job_may_not_name_other_devices_than_its_tasks():
    with pytest.raises(UserError, match="started 4 processes"):
        submitted_setup(compose(["hw=cpu", "hw.devices=2"]), {"nodes": 1, "tasks_per_node": 4})


@pytest.mark.full
def test_a_batch_that_does_not_suit_the_tasks_is_refused_before_submitting(lmexp, small):
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=3"]
    assert "among 3 data-parallel ranks" in lmexp("-m", *small, *launcher, "seed=0,1", status=2).stderr
    assert not any(lmexp.folder.iterdir())
