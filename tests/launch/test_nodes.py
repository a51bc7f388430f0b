"""Several launchers of one command: nodes that the user starts, and Slurm's tasks."""

import os
import subprocess
import sys

import pytest

from lmexp.store import RunFolder
from tests.experiments import assert_identical, read_result
from tests.harness import free_port
from tests.launch import faults

pytestmark = pytest.mark.full


def nodes(address="127.0.0.1"):
    """Each one's overrides."""
    cluster = ["hw.nodes=2", "hw.devices=1", f"hw.master_addr={address}", f"hw.master_port={free_port()}"]
    return [[*cluster, f"hw.node_rank={rank}"] for rank in range(2)]


def tasks(nodes=1):
    """The environments that srun gives to two."""
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_NNODES": str(nodes)}
    step |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [step | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank // nodes)} for rank in range(2)]


@pytest.fixture
def namespaces():
    """Two network namespaces, 10.0.0.1 and 10.0.0.2, on a cable of their own. Neither has the host name's address."""
    names, made = [f"lmexp-test-{os.getpid()}-{index}" for index in range(2)], []

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    try:
        try:
            for name in names:
                ip(f"netns add {name}")
                made.append(name)
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs the right to make network namespaces")
        for index, name in enumerate(names):
            for command in (f"address add 10.0.0.{index + 1}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield [["ip", "netns", "exec", name, sys.executable] for name in names]
    finally:
        for name in made:
            ip(f"netns delete {name}")


def test_nodes_whose_names_resolve_to_loopback_find_each_other(lmexp, small, namespaces):
    experiment = [*small, "parallel=fsdp", "train.steps=3"]
    first, second = nodes("10.0.0.1")
    first.append("hw.master_addr=127.0.1.1")  # what Debian makes of a node's own name
    started = [
        lmexp.spawn(*experiment, *node, "run.dir=run", through=namespace)
        for node, namespace in zip((first, second), namespaces, strict=True)
    ]
    for node in started:
        node.wait()
    lmexp(*experiment, "run.dir=whole")
    assert_identical(lmexp.folder / "run", lmexp.folder / "whole")


@pytest.mark.parametrize(
    ("refusing", "mistake", "message"),
    [(0, "train.batch_size=7", "does not divide"), (0, "optimizer=admaw", "adamw"), (1, "hw.devices=2", "same hw")],
)
def test_one_nodes_refusal_ends_the_other(lmexp, small, refusing, mistake, message):
    started = [lmexp.start(*small, *node, *[mistake] * (rank == refusing)) for rank, node in enumerate(nodes())]
    for node in started:
        assert message in node.wait(2).stderr


@pytest.mark.parametrize(("action", "message"), [("raise", "a bug on one rank"), ("SIGSTOP", "Rank 1 was stopped")])
def test_a_failure_on_another_node_is_recorded_with_its_cause(lmexp, small, action, message):
    command, env = [*faults.overrides(small), "run.dir=run"], {"FAULT": f"step3:1:{action}"}
    for node in [lmexp.start(*command, *node, env=env) for node in nodes()]:
        assert message in node.wait(1).stderr
    assert message in read_result(lmexp.folder / "run")["error"]


def test_a_failing_task_is_reported_once(lmexp, small):
    command = [*faults.overrides(small), "run.dir=run"]
    started = [lmexp.start(*command, env=task | {"FAULT": "step3:1:exit"}) for task in tasks()]
    assert "".join(task.wait(1).stderr for task in started).count("Rank 1 called sys.exit(0)") == 1
    assert read_result(lmexp.folder / "run")["status"] == "failed"


def test_the_timeout_does_not_run_while_the_first_task_prepares(lmexp, small):
    command = [*faults.overrides(small), "train.steps=2", "hw.timeout_minutes=0.15"]
    first, second = tasks()
    for task in [lmexp.start(*command, env=first | {"FAULT": "build:0:sleep_12"}), lmexp.start(*command, env=second)]:
        task.wait()


@pytest.mark.parametrize(("rank", "message"), [(0, "Only 1 of the 2"), (1, "did not answer")])
def test_a_node_that_nobody_joins_says_so(lmexp, small, rank, message):
    done = lmexp.start(*small, *nodes()[rank], "hw.timeout_minutes=0.01")
    assert message in done.wait(1).stderr


def test_under_an_outside_launcher_a_sweep_outlives_a_failed_job(lmexp, small):
    experiment = [*faults.overrides(small), "parallel=ddp"]
    fault = {"FAULT": "step5:1:SIGKILL"}
    first, second = [lmexp.start("-m", *experiment, "train.steps=6,4", env=task | fault) for task in tasks()]
    assert "1 of 2 jobs did not finish" in first.wait(1).stderr
    assert not second.wait().stdout
    (sweep,) = (lmexp.folder / "runs").iterdir()
    assert "SIGKILL" in read_result(sweep / "train.steps=6")["error"]
    lmexp(*experiment, "train.steps=4", "run.dir=alone")
    assert_identical(sweep / "train.steps=4", lmexp.folder / "alone")


def test_a_task_with_a_node_to_itself_starts_a_worker_for_each_device(lmexp, small):
    experiment = [*small, "parallel=fsdp", "train.steps=2"]
    for task in [lmexp.start(*experiment, "hw.devices=2", "run.dir=run", env=task) for task in tasks(nodes=2)]:
        task.wait()
    assert RunFolder(lmexp.folder / "run").provenance["hardware"]["processes"] == 4
    lmexp(*experiment, "hw.devices=4", "run.dir=whole")
    assert_identical(lmexp.folder / "run", lmexp.folder / "whole")


@pytest.mark.parametrize("launcher", ["nodes", "srun"])
def test_verify_on_the_real_runs_ranks(lmexp, small, launcher):
    command = ["verify", "--on-device", "--json", *small, "--only=resume_fsdp_as_single", "--only=deepspeed_zero3"]
    if launcher == "nodes":
        first, second = [lmexp.start(*command, *node) for node in nodes()]
    else:
        first, second = [lmexp.start(*command, env=task) for task in tasks()]
    report = first.wait().json
    assert [case["status"] for case in report["cases"].values()] == ["ok", "skipped"]
    assert "2 cpu ranks" in report["notes"][-1]
    assert not second.wait().stdout and not any(lmexp.folder.iterdir())
