import statistics

import pytest

from tests.commands.test_eval import TEXT, TINY
from tests.harness import read_metrics


@pytest.mark.slow
def test_a_real_sweep_is_ranked_by_the_group_that_was_swept(lmexp):
    (lmexp.folder / "text.txt").write_text(TEXT)
    lmexp("-m", *TINY, "data.path=text.txt", "optimizer=muon,adamw", "seed=0,1", "run.dir=sweep")

    report = lmexp("compare", "sweep", "--json", "--html", "page.html").json
    assert sorted(str(group["settings"]) for group in report["groups"]) == [
        "{'optimizer': 'adamw'}",
        "{'optimizer': 'muon'}",
    ]
    for group in report["groups"]:
        losses = [read_metrics(run["folder"], "val/loss")[-1] for run in group["runs"]]
        expected = (2, statistics.mean(losses), statistics.stdev(losses))
        assert (group["n"], group["mean"], group["std"]) == pytest.approx(expected)
    assert report["groups"][0]["mean"] < report["groups"][1]["mean"]
    assert report["warnings"] == []
    assert "optimizer=muon" in (lmexp.folder / "page.html").read_text(encoding="utf-8")

    worst = report["groups"][1]["settings"]["optimizer"]
    lines = lmexp("compare", "sweep", "--higher-is-better").stdout.splitlines()
    assert next(line for line in lines if "best" in line).split()[0] == f"optimizer={worst}"


def test_a_folder_without_runs_exits_2(lmexp):
    assert "holds no run" in lmexp("compare", ".", status=2).stderr
