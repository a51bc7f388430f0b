"""`make gpu-report`, rehearsed on the CPU. A few checks run, and the others are planned as a GPU would get them."""

import getpass
import importlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from lmexp.commands import plan
from lmexp.config import compose
from lmexp.guest import as_guest
from tests.experiments import is_alive, wait_until
from tests.harness import ROOT

pytestmark = pytest.mark.full

SCRIPT = [sys.executable, str(ROOT / "benchmarks" / "gpu_report.py")]


@pytest.fixture
def gpu_report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_report")


@pytest.fixture
def report(gpu_report, tmp_path):
    return gpu_report.Report(tmp_path, tmp_path, gpu_bytes=None, deadline=math.inf, limit=600)


@pytest.fixture
def main(gpu_report, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return gpu_report.main


def rows_in(output):
    cells = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]
    return {name: (outcome, details) for name, outcome, details, _ in cells[1:]}


def test_a_rehearsal_runs_each_kind_of_check_and_goes_on_after_a_failure(gpu_report, main, monkeypatch, capsys):
    for name, device in {"misspelt": "train.stepz=1", "other_rate": "optimizer.lr=0.0101"}.items():
        monkeypatch.setitem(gpu_report.CHECKS, name, gpu_report.Agreement(device=device))
    names = ["modern", "generation", "bf16", "misspelt", "other_rate"]
    assert main(["--rehearse", "--jobs=1", *(f"--only={name}" for name in reversed(names))]) == 1
    output = capsys.readouterr().out
    rows = rows_in(output)
    assert list(rows) == names
    assert [outcome for outcome, _ in rows.values()] == ["ok", "ok", "ok", "FAILED", "FAILED"], output
    assert "MFU" in rows["modern"][1] and "of plan's" in rows["modern"][1]
    assert "tokens/s in a batch of 64" in rows["generation"][1]
    assert "stepz" in rows["misspelt"][1] and "off the CPU's loss" in rows["other_rate"][1]
    assert "3 ok, 2 failed" in output and str(ROOT) not in output


def test_every_check_can_be_planned_for_a_gpu(gpu_report, report, lmexp, monkeypatch, capsys):
    monkeypatch.chdir(report.folder)
    gpu_report.write_inputs(report.folder, tiny=False)
    lmexp(*gpu_report.Agreement().overrides(), "hw=cpu", "train.steps=1", f"run.dir={gpu_report.TEACHER}")
    report.gpu_bytes, plans = 80 * 10**9, {}
    for name, check in gpu_report.CHECKS.items():
        if isinstance(check, gpu_report.Generation):
            assert compose(check.overrides(tiny=False))["model"]["width"] == 2048
        elif not getattr(check, "needs", None) or importlib.util.find_spec(check.needs):
            capsys.readouterr()
            with as_guest():
                plan.main(["--json", *report.on_device(check)])
            plans[name] = json.loads(capsys.readouterr().out.splitlines()[-1])  # DeepSpeed may speak first
            assert plans[name]["fits"] is not False, name
    assert plans["llama_1b"]["parameters"] == 1_235_814_400
    recipe = compose(["experiment=modern", "model.layers=12"])
    assert gpu_report.CHECKS["modern"].vocabulary == recipe["tokenizer"]["size"]
    assert plans["modern"]["tokens_per_step"] == 2**19


@pytest.mark.parametrize(("peak", "outcome"), [(11e9, "ok"), (13e9, "FAILED"), (7e9, "FAILED")])
def test_a_gpus_peak_is_held_to_the_plan(gpu_report, report, peak, outcome):
    planned = {"bytes_per_device": 10e9, "flops_per_token": 1e9, "micro_batch_size": 2, "seq_len": 8, "compile": True}
    step = {"train/loss": 1.0, "perf/peak_memory_bytes": peak}
    steps = [step | {"step": at, "perf/tokens_per_second": speed} for at, speed in enumerate([1, 2, 5e4], start=1)]
    (report.folder / "modern").mkdir()
    (report.folder / "modern" / "metrics.jsonl").write_text("\n".join(map(json.dumps, steps)))
    report.gpu_bytes, report.run = 80 * 10**9, lambda *_: f"warning: first\n{json.dumps(planned)}"
    row = report.row("modern", gpu_report.CHECKS["modern"])
    assert row.outcome == outcome and row.details.startswith("50,000 tokens/s, 50 TFLOP/s, MFU unknown")
    report.gpu_bytes = 8 * 10**9
    assert report.row("modern", gpu_report.CHECKS["modern"]).outcome == "skipped"


@pytest.mark.parametrize("fault", [{"train/loss": math.nan}, {"train/loss": None}, {"train/grad_norm": 1.01}])
def test_one_bad_step_is_a_disagreement(gpu_report, fault):
    good = [{"step": step + 1, "train/loss": 2.0, "train/grad_norm": 1.0} for step in range(gpu_report.STEPS)]
    curves = good, good[:-1], [*good[:3], good[3] | fault, *good[4:]]
    assert [gpu_report.compare(each, good, gpu_report.Agreement())[0] for each in curves] == [True, False, False]


@pytest.mark.parametrize(("limit", "outcome"), [("check", "FAILED"), ("report", "not run")])
def test_a_command_that_is_out_of_time_ends_with_its_children(gpu_report, report, limit, outcome):
    soon = time.monotonic() + 1
    report.deadline, until = (math.inf, soon) if limit == "check" else (soon, math.inf)
    with pytest.raises(gpu_report.Ended) as ended:
        report.run("hang", ["sh", "-c", "sleep 600 & echo $!; wait"], until)
    assert ended.value.args[0] == outcome
    child = int((report.logs / "hang.log").read_text())
    wait_until(lambda: not (psutil.pid_exists(child) and is_alive(psutil.Process(child))), seconds=30)


def test_a_reason_is_the_error_and_names_nobody(report):
    error = f"torch.OutOfMemoryError: {getpass.getuser()} at {socket.gethostname()} | {Path.home()}/a.py, /opt/b"
    (log := report.logs / "log").write_text(f"Traceback\n{error}\nSet TORCHDYNAMO_VERBOSE=1\n")
    assert report.reason_in(log) == "torch.OutOfMemoryError: NAME at NAME / PATH, PATH"


def test_a_report_that_is_stopped_completes_its_table_and_leaves_no_files(gpu_report, tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*SCRIPT, "--rehearse"], env=env, stdout=subprocess.PIPE, text=True) as process:
        wait_until(lambda: process.poll() is not None or any(tmp_path.glob("*/plan_modern.log")))
        process.terminate()
        rows = rows_in(process.communicate()[0])
    assert rows.keys() == gpu_report.CHECKS.keys() and rows["modern"] == ("not run", "cut short")
    assert process.returncode == 1 and not any(tmp_path.glob("lmexp-report-*"))


def test_it_refuses_a_machine_without_a_gpu(main, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "--rehearse" in capsys.readouterr().err
