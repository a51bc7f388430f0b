"""The calls that Gaudi needs, and their order, against the stand-in for Intel's package in `bridge/`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lmexp.hardware import Gaudi
from tests.experiments import SGD
from tests.harness import Command, on_ranks, read_checkpoint, read_metrics

BRIDGE = Path(__file__).parent / "bridge"
STEP_EVENTS = ("forward", "backward", "update", "mark")


@pytest.fixture(scope="module")
def gaudi(small):
    """Two steps of two micro-batches, with the bridge installed."""
    sizes = ["model.layers=2", "train.steps=2", "train.micro_batch_size=2", "train.batch_size=4"]
    return [*small, *SGD, *sizes, "hw=gaudi", f"run.import_paths=[{BRIDGE}]", "run.dir=run"]


def read_calls(folder):
    """Each process's."""
    return [[json.loads(line) for line in file.read_text().splitlines()] for file in folder.glob("calls_*")]


def only(calls, *events):
    return [call for call in calls if call[0] in events]


def order(calls, *events):
    return " ".join(call[0] for call in only(calls, *events))


@pytest.fixture(scope="module")
def lazy_run(tmp_path_factory, gaudi):
    lmexp = Command(tmp_path_factory.mktemp("lazy"))
    questions = [{"goal": "go " * size, "sol1": "a", "sol2": "lazy dog", "label": 0} for size in range(1, 40)]
    (lmexp.folder / "piqa.jsonl").write_text("\n".join(map(json.dumps, questions)))
    piqa = ["eval=piqa", "eval.piqa.path=piqa.jsonl", "eval.piqa.window=16"]
    profile = ["profile.enabled=true", "profile.wait=0", "profile.active=1"]
    lmexp(*gaudi, "hw.lazy=true", "hw.devices=1", *piqa, *profile)
    (calls,) = read_calls(lmexp.folder)
    return lmexp.folder / "run", calls


def test_lazy_mode_marks_each_backward_pass_update_and_eval_batch(lazy_run):
    _, calls = lazy_run
    assert calls[:3] == [["load", "1", "1"], ["hccl"], ["acquire", None]]  # alone, it takes any free card
    step = "seed " + "forward backward mark " * 2 + "seed update mark "
    eval_batches = len(only(calls, "forward")) - 4
    assert order(calls, "seed", *STEP_EVENTS) + " " == step * 2 + "forward mark " * eval_batches


def test_training_has_one_shape_and_all_evals_another(lazy_run):
    _, calls = lazy_run
    shapes = [tuple(call[1:]) for call in only(calls, "forward")]
    assert shapes[:4] == [(True, 2, 16)] * 4
    assert len(shapes[4:]) > 1 and set(shapes[4:]) == {(False, 256, 16)}


def test_a_checkpoint_from_lazy_mode_loads_without_the_bridge(lazy_run):
    run, _ = lazy_run
    assert read_checkpoint(run)["head.norm.weight"].shape == (32,)


def test_the_figures_and_the_trace_are_the_cards(lazy_run):
    run, calls = lazy_run
    assert read_metrics(run, "perf/peak_memory_bytes") == [123, 123]
    assert 0 < read_metrics(run, "perf/mfu")[0] < 1e-3  # of a Gaudi 2
    assert only(calls, "profile") == [["profile", "CPU", "HPU"]]


@pytest.mark.full
def test_fsdp_workers_take_their_cards_before_they_meet(lmexp, gaudi):
    lmexp(*gaudi, "parallel=fsdp", "train.batch_size=8", env={"HABANA_VISIBLE_MODULES": "6,7"})
    launcher, *workers = sorted(read_calls(lmexp.folder), key=len)
    assert launcher == [["load", "0", "1"], ["hccl"]]  # it holds no card
    assert sorted(calls[:4] for calls in workers) == [
        [*launcher, ["acquire", module], ["join", "cpu:gloo,hpu:hccl"]] for module in ("6", "7")
    ]
    for calls in workers:
        assert order(calls, *STEP_EVENTS) == ("forward backward " * 2 + "update ") * 2 + "forward"  # and no mark


@pytest.mark.full
def test_auto_finds_the_cards_and_compiles_for_them(lmexp, gaudi):
    lmexp(*gaudi, "hw=auto", "hw.device_ids=[5]", "train.compile=true", "train.steps=1")
    (calls,) = read_calls(lmexp.folder)
    assert only(calls, "acquire") == [["acquire", "5"]]
    assert {shapes for _, shapes in only(calls, "compile")} == {"static"}


def test_auto_takes_the_cpu_where_the_software_has_no_card(lmexp, gaudi):
    assert "on cpu" in lmexp("plan", *gaudi, "hw=auto", env={"STAND_IN_CARDS": "0"}).stdout


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "mode"),
    [
        ("hw=gaudi hw.lazy=true", "1"),
        ("hw=auto", "0"),
        ("-m hw=gaudi seed=0,1", "0"),
        ("plan hw=gaudi", "0"),
        ("resume RUN", "1"),
        ("fork RUN", "1"),
        ("reproduce RUN", "1"),
        ("eval RUN", "0"),
        ("generate RUN", "0"),
    ],
)
def test_the_mode_is_set_before_torch_loads(tmp_path, lazy_run, command, mode):
    (tmp_path / "torch.py").write_text("import os\nprint(os.environ.get('PT_HPU_LAZY_MODE'), flush=True)\nos._exit(0)")
    arguments = [sys.executable, "-m", "lmexp", *command.replace("RUN", str(lazy_run[0])).split()]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, BRIDGE, Path(__file__).parents[2]]))}
    assert subprocess.check_output(arguments, cwd=tmp_path, env=env, stderr=subprocess.STDOUT, text=True) == f"{mode}\n"


def start_under_a_launcher(folder):
    os.chdir(folder)
    sys.path.append(str(BRIDGE))
    Gaudi(device_ids=[3]).resolve().activate()
    return {name: os.environ.get(name) for name in ("MASTER_ADDR", "WORLD_SIZE", "HLS_MODULE_ID")}


def test_the_bridge_chooses_neither_the_meeting_point_nor_the_card(tmp_path):
    (environment,) = on_ranks(1, start_under_a_launcher, tmp_path)
    assert environment == {"MASTER_ADDR": None, "WORLD_SIZE": "1", "HLS_MODULE_ID": "3"}


def test_a_card_has_no_index():
    assert Gaudi().device == torch.device("hpu")


@pytest.mark.parametrize(
    ("overrides", "env", "advice"),
    [
        ("hw.lazy=true train.compile=true", {}, "hw.lazy=false"),
        ("hw.lazy=true parallel=fsdp", {}, "shards weights only in eager mode"),
        ("hw.lazy=true parallel=tp", {}, "shards weights only in eager mode"),
        pytest.param("parallel=deepspeed", {}, "own fork", marks=pytest.mark.full),
        ("quantize=int8_mixed hw.devices=1", {}, "quantize=none"),
        ("hw.devices=4", {"HABANA_VISIBLE_MODULES": "0,1"}, "lower hw.devices"),
        ("", {"STAND_IN_FAULT": "Wrong torch."}, "Wrong torch. It needs the version"),
    ],
)
def test_refusals(lmexp, gaudi, overrides, env, advice):
    assert advice in lmexp(*gaudi, *overrides.split(), env=env, status=2).stderr
    assert not (lmexp.folder / "run").exists()


def test_without_the_software_only_planning_works(lmexp, small):
    experiment = [*small, "hw=gaudi", "hw.devices=8", "parallel=fsdp"]
    assert "habana_frameworks" in lmexp(*experiment, status=2).stderr
    assert "8 processes (8 shards) on hpu" in lmexp("plan", *experiment).stdout
