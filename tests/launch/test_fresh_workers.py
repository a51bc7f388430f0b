"""The main job in fresh interpreters, as a GPU runs it. Forked ranks have imported everything, and hide its races."""

import os
import signal
import sys

import pytest

from tests.experiments import assert_close, wait_for_step
from tests.harness import Command, read_metrics
from tests.launch import faults

STEPS = 150
pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def experiment(real_data):
    return [
        *("data=text", f"data.path={real_data}/text/tinyshakespeare.txt", "data.seq_len=16", "optimizer=muon"),
        *("model.width=16", "model.layers=1", "model.heads=2", "train.batch_size=2", f"train.steps={STEPS}"),
        *("checkpoint.every=10", "eval.loss.limit=16", "precision=fp32", "run.sample_tokens=0", "run.dir=run"),
        *("hw=cpu", f"hw._target_={faults.__name__}.SpawningCpu"),
    ]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, experiment):
    lmexp = Command(tmp_path_factory.mktemp("one_process"))
    lmexp.spawn(*experiment, "hw._target_=lmexp.hardware.Cpu").wait()
    return lmexp.folder / "run"


def test_one_process_learns_and_saves_as_it_goes(one_process):
    assert read_metrics(one_process, "val/loss")[-1] < 3.3  # the entropy of the text's single bytes
    assert {path.name for path in (one_process / "checkpoints").iterdir()} >= {f"step_{STEPS - 10}", f"step_{STEPS}"}


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_spawned_workers_train_the_same_model(lmexp, experiment, one_process, layout):
    lmexp.spawn(*experiment, f"parallel={layout}").wait()
    assert_close(lmexp.folder / "run", one_process, 1e-3)


def test_a_hang_up_of_the_whole_process_group_saves_quietly(lmexp, experiment):
    leader = [sys.executable, "-c", "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])", sys.executable]
    started = lmexp.spawn(*experiment, "parallel=ddp", "train.steps=1e6", through=leader)
    wait_for_step(lmexp.folder / "run", 1)
    os.killpg(started.pid, signal.SIGHUP)
    output = started.wait(143).output
    assert "Saved step" in output and "Traceback" not in output
