import json
import signal
from pathlib import Path

import pytest
import yaml

from lmexp.scaling import read_points
from tests.experiments import assert_identical, read_result, wait_until
from tests.harness import Command

pytestmark = pytest.mark.slow

SMALL = ["model.layers=1", "data.seq_len=16", "train.batch_size=8", "eval.loss.limit=32", "precision=fp32", "hw=cpu"]
COMMAND = [
    "ladder",
    *SMALL,
    "optimizer=adamw",
    "optimizer.lr=0.008",
    "--sizes",
    "3",
    "--budget",
    "1.2e10",
    "run.dir=ladder",
]


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Stopped once on its way."""
    lmexp = Command(tmp_path_factory.mktemp("ladder"))
    started = lmexp.start(*COMMAND)
    wait_until(lambda: (lmexp.folder / "ladder" / "ladder.json").exists() or not started.process.is_alive())
    started.process.terminate()
    started.wait(128 + signal.SIGTERM)
    assert "lacks some of its runs" in read_points(lmexp.folder / "ladder")[1][-1]
    return lmexp, lmexp(*COMMAND, "--json").json


def test_a_ladder_tunes_trains_what_it_planned_and_fits(trained):
    lmexp, report = trained
    folder, (planned,) = lmexp.folder / "ladder", report["plan"]["variants"]
    (variant,) = json.loads((folder / "ladder.json").read_text())["variants"]

    losses = {
        config_of(run)["optimizer"]["lr"]: read_result(run)["metrics"]["val/loss"]
        for run in (folder / "tuning").iterdir()
    }
    best = min(losses, key=losses.get)
    assert variant["rates"] == {"optimizer.lr": best} and {best / 2, best * 2} <= losses.keys()

    runs = [folder / run for run in variant["runs"]]
    configs = [config_of(run) for run in runs]
    assert {(each["optimizer"]["lr"], each["model"]["base_width"]) for each in configs} == {(best, 32)}
    assert sorted((each["model"]["width"], each["seed"], each["train"]["steps"]) for each in configs) == [
        (model["width"], seed, steps)
        for model in planned["models"]
        for seed in model["seeds"]
        for steps in planned["steps"]
    ]
    assert len({each["model"]["width"] / each["model"]["heads"] for each in configs}) == 1

    def flops(run):
        provenance = json.loads((run / "provenance.json").read_text())
        return read_result(run)["flops"] * (1 - provenance["step"] / read_result(run)["step"])

    a_try = flops(next((folder / "tuning").iterdir()))
    assert (
        sum(map(flops, runs)) + 5 * a_try == pytest.approx(report["plan"]["flops"])
        and report["plan"]["flops"] <= 1.2e10
    )
    assert report["fits"] == lmexp("scaling", folder, "--json").json["fits"]
    assert report["fits"][0]["runs"] == len(runs)

    # Its forks are not independent of each other.
    assert len({point.lineage for point in read_points(folder)[0]}) == len(runs) // 4
    assert sorted(point[1:] for point in read_points(folder / "grid")[0]) == sorted(
        point[1:] for point in read_points(folder)[0]
    )

    # The longest run has forked three times, and is still the run that trains from the start.
    provenance = json.loads((runs[-1] / "provenance.json").read_text())
    assert provenance["step"] == planned["forks_at"][-1] > 0
    lmexp(*(each for each in provenance["overrides"] if not each.startswith("fork_from")), "run.dir=whole")
    assert_identical(runs[-1], lmexp.folder / "whole")

    # Repeating the command trains nothing.
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("result.json")}
    assert "Job" not in lmexp(*COMMAND).output
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("result.json")} == before


def test_variants_come_from_a_sweep_and_from_flags(lmexp):
    added = "model/mlp=moe model.mlp_width=192"
    overrides = ["optimizer=adamw,muon", "seed=3,4", "--variant", added, "--variant", "schedule=cosine"]
    plan = lmexp("ladder", *overrides, "--budget", "1e17", "--dry-run", "--json").json["plan"]
    baseline, muon, experts, cosine = plan["variants"]
    assert [each["name"] for each in plan["variants"]] == [
        "optimizer=adamw",
        "optimizer=muon",
        added,
        "schedule=cosine",
    ]
    assert 0.95e17 < plan["flops"] <= 1e17
    assert [model["seeds"] for model in baseline["models"]] == [[3, 4, 5], [3, 4], [3, 4], [3, 4]]
    assert {model["width"] / model["heads"] for model in baseline["models"]} == {32}
    assert baseline["tokens"][-1] > 8 * baseline["models"][-1]["parameters"]
    assert muon["models"] == baseline["models"]
    assert experts["models"][-1]["parameters"] > 2 * baseline["models"][-1]["parameters"]
    assert all(baseline["forks_at"][1:]) and not any(cosine["forks_at"])
    assert not list(Path(lmexp.folder).glob("runs/*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.steps=100"], "leave out train.steps=100"),
        (["--budget", "1e9"], "Raise the budget"),
        (["--budget", "nan"], "number of FLOPs"),
        (["eval.loss=null"], "val/loss"),
        (["model.post_norm=false,true"], "model.base_width=null"),
        (["--variant", "model.activation=swigloo"], "swigloo"),
        (["--variant", "seed=1"], "not its seed"),
    ],
)
def test_a_ladder_is_refused_before_any_run(lmexp, arguments, message):
    assert message in lmexp("ladder", *arguments, "run.dir=ladder", status=2).output
    assert not (lmexp.folder / "ladder").exists()
