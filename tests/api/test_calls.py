"""The Python functions do what the commands do, and leave the process as they found it."""

import os
import platform
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.nn.functional as F
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

import lmexp as api
from lmexp.errors import UserError
from lmexp.run import Run
from tests.experiments import SGD, assert_close, assert_identical, read_result
from tests.harness import ROOT, read_checkpoint, read_metrics

OPTIMIZER = """
import torch

class Scaled(torch.optim.SGD):
    def __init__(self, params, lr: float = 0.1, **unused):
        super().__init__(params, lr * {scale})
"""


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def process_state():
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "directory": os.getcwd(),  # noqa: PTH109
        "path": sys.path.copy(),
        "main": sys.modules["__main__"],
        "hydra": (HydraConfig.initialized(), GlobalHydra.instance().is_initialized()),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()),
        "generator": torch.get_rng_state().tolist(),
    }


def test_importing_loads_neither_torch_nor_hydra():
    check = "import sys, lmexp; lmexp.errors.UserError; assert not {'torch', 'hydra', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def test_calls_follow_each_other_and_equal_the_command(lmexp, small, tmp_path):
    experiment = [*small, "train.steps=4", "checkpoint.keep_every=2", "model.dropout=0.1"]
    lmexp(*experiment, "run.dir=command")
    (tmp_path / "own").mkdir()
    before = process_state()

    half = api.train(*experiment, "train.stop_at=2", "train.deterministic=true", "hw.threads=1", config_dir="own")
    assert (half.status, half.step, half.config["model"]["width"]) == ("stopped", 2, 32)
    whole = api.resume(half)
    assert (whole.path, whole.status) == (half.path, "finished") and whole == api.open_run(whole.path)
    assert [record["step"] for record in half.metrics] == [1, 2]
    assert [record["train/loss"] for record in whole.metrics] == read_metrics("command", "train/loss")
    assert_identical(whole.path, "command")
    assert_identical(api.fork(whole.path, step=2).path, "command")
    assert api.train(*experiment, f"run.dir={whole.path}").had_ended
    assert api.evaluate(whole.path)["val/loss"] == pytest.approx(whole.last_metrics["val/loss"], rel=1e-6)

    model, tokenizer = api.load(whole.path, "hw.threads=2")
    assert process_state() == before
    rows = Run(whole.config).dataset.validation
    row = torch.tensor(tokenizer.encode(["the quick brown fox"])[0])[None]
    assert not model.training and model(row).shape == (1, 19, tokenizer.vocab_size)
    inputs, targets, positions = (torch.tensor([each[index].tolist() for each in rows]) for index in range(3))
    loss = F.cross_entropy(model(inputs, positions).flatten(0, 1), targets.flatten())
    assert loss.item() == pytest.approx(whole.last_metrics["val/loss"], rel=1e-5)


def test_a_call_from_another_thread(small):
    with ThreadPoolExecutor() as threads:
        assert threads.submit(api.train, *small, "train.steps=1").result().status == "finished"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.train("model.widht=3"), "Did you mean model.width"),
        (lambda: api.train("--help"), "override"),
        (lambda: api.train("seed=0,1"), "several values"),
        (lambda: api.train(["seed=0"]), "a string of its own"),
        (lambda: api.train(config_dir="nowhere"), "not a folder"),
        (lambda: api.train("optimizer._target_=__main__.Gone"), "notebook or script"),
        (lambda: api.resume("nowhere"), "not a run folder"),
        (lambda: api.fork("nowhere"), "not a run folder"),
        (lambda: api.open_run("nowhere"), "not a run folder"),
        (lambda: api.evaluate("."), "config.json"),
        (lambda: api.load(".", step=3), "needs a run"),
        (lambda: api.load(".", step="3"), "whole number"),
        (lambda: api.load("./no/such/run"), "no file or folder here"),
        (lambda: api.resume(None), "by its path"),
    ],
)
def test_bad_input_is_a_user_error(call, message):
    before = process_state()
    with pytest.raises(UserError, match=message):
        call()
    assert process_state() == before


def test_a_run_that_diverges_is_a_result(small):
    assert api.train(*small, *SGD, "optimizer.lr=1e12", "train.clip_norm=0", "train.steps=8").status == "diverged"


def test_each_call_trains_the_users_files_as_they_are_then(small, tmp_path):
    def distance_moved(folder, scale):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "own_parts.py").write_text(OPTIMIZER.format(scale=scale))
        own = ["optimizer=sgd", "optimizer._target_=own_parts.Scaled", "schedule=constant"]
        run = api.train(*small, *own, "train.steps=1", config_dir=tmp_path / folder)
        return read_checkpoint(run.path)["head.norm.weight"].dist(torch.ones(32)).item()

    first = distance_moved("one", 1)
    assert distance_moved("one", 10) == pytest.approx(10 * first, rel=1e-2)
    assert distance_moved("other", 100) == pytest.approx(100 * first, rel=1e-2)


def test_a_run_records_its_size_and_its_flops(small):
    """Counted by hand: 3 layers of width 32, with 2 of 4 heads for keys and values, and 257 tokens."""
    block, vocabulary = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 48, 257 * 32
    shape = ["model.tie_embeddings=false", "model.norm=rms"]
    run = api.train(*small, *shape, "train.steps=2")
    inner = 3 * block + 7 * 32
    assert run.parameters == {
        "total": inner + 2 * vocabulary,
        "trainable": inner + 2 * vocabulary,
        "non_embedding": inner,
    }

    def flops(seq_len, tokens):
        return (6 * (3 * block + vocabulary) + 12 * 3 * 32 * (seq_len + 1) / 2) * tokens

    assert run.flops == read_result(run.path)["flops"] == flops(16, run.last_metrics["tokens"])
    longer = api.fork(run.path, "data.seq_len=32", "train.steps=3")
    assert longer.flops == run.flops + flops(32, longer.last_metrics["tokens"] - run.last_metrics["tokens"])


@pytest.mark.full
def test_a_script_without_a_main_guard_starts_ranks_that_have_its_class(lmexp, small, tmp_path):
    overrides = [*small, "optimizer=sgd", "optimizer._target_=__main__.Scaled", "train.steps=3"]
    overrides += ["~schedule", "schedule._target_=__main__.flat"]
    (tmp_path / "script.py").write_text(
        f"import lmexp\nprint('once')\n{OPTIMIZER.format(scale=3)}\ndef flat(): return lambda step: 1.0\n"
        f"for each in 'single', 'ddp':\n    lmexp.train(*{overrides}, 'parallel=' + each, 'run.dir=' + each)"
    )
    printed = subprocess.check_output(
        [sys.executable, "script.py"], env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True
    )
    assert printed.count("once") == 1
    assert_close("ddp", "single", 1e-5)
    assert "warning" not in lmexp("export", "single", "out").output  # the weights need neither class


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_large_blocks_go_back_to_the_system_after_a_run(small, tmp_path):
    api.train(*small, "train.steps=1", f"run.dir={tmp_path / 'run'}")
    before = psutil.Process().memory_info().data
    torch.empty(2**32, dtype=torch.uint8)
    assert psutil.Process().memory_info().data - before < 2**28
