import shutil
import statistics

import pytest

import lmexp as api
from lmexp.compare import compare_runs, write_page
from lmexp.compare.difference import diff_runs
from lmexp.errors import UserError
from lmexp.scaling import read_results
from lmexp.store import RunFolder
from tests.commands.support import TEXT, TINY
from tests.experiments import write_documents
from tests.harness import read_metrics


@pytest.mark.full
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
    assert next(line for line in lines if line.strip().startswith("optimizer=")).split()[0] == f"optimizer={worst}"


def test_a_folder_without_runs_exits_2(lmexp):
    assert "holds no run" in lmexp("compare", ".", status=2).stderr


@pytest.mark.full
def test_runs_from_one_checkpoint_are_seeds_of_one_setting(small, tmp_path):
    """Each keeps its own copy of the checkpoint, and begins with a record of step 0."""
    api.train(*small, "train.steps=1", f"run.dir={tmp_path}/base")
    tuning = [*small, "train.steps=1", f"init_from={tmp_path}/base", "logger=tensorboard"]
    runs = [api.train(*tuning, f"seed={seed}", f"run.dir={tmp_path}/{seed}").path for seed in (0, 1)]
    comparison = compare_runs(runs)
    assert [group.n for group in comparison.groups] == [2] and read_metrics(runs[0], "step") == [0, 1]
    write_page(comparison, tmp_path / "page.html")
    assert diff_runs(*map(RunFolder, runs))["config"] == {"seed": [0, 1]}


def test_runs_from_seeds_of_one_experiment_pool_also_after_those_are_deleted(small, tmp_path):
    for seed in (0, 1):
        base = api.train(*small, "train.steps=1", f"seed={seed}", f"run.dir={tmp_path}/base/{seed}").path
        api.train(*small, "train.steps=1", f"init_from={base}", f"run.dir={tmp_path}/tuned/{seed}")
    for _ in range(2):
        assert [(group.settings, group.n) for group in compare_runs([tmp_path / "tuned"]).groups] == [({}, 2)]
        shutil.rmtree(tmp_path / "base", ignore_errors=True)


def test_a_mix_compares_with_the_one_source_on_which_it_validates(tmp_path):
    book, filler = (write_documents(tmp_path / f"{seed}.jsonl", seed=seed) for seed in (0, 1))
    model = [each for each in TINY if not each.startswith("data")]
    sources = {"book": book, "filler": filler}
    mix = [f"+data@data.sources.{name}=text" for name in sources]
    mix = ["data=mix", *mix, *(f"data.sources.{name}.path={path}" for name, path in sources.items())]
    plain = api.train(*model, "data=text", f"data.path={book}", f"run.dir={tmp_path}/plain")
    filled = api.train(*model, *mix, "data.sources.filler.val_fraction=0", f"run.dir={tmp_path}/filled")
    both = api.train(*model, *mix, f"run.dir={tmp_path}/both")
    assert [group.n for group in compare_runs([plain.path, filled.path]).groups] == [1, 1]
    on_the_book = api.evaluate(filled.path, "data=text", f"data.path={book}")
    assert on_the_book["val/loss"] == pytest.approx(filled.last_metrics["val/loss"], rel=1e-5)
    with pytest.raises(UserError, match="differ in their validation data"):
        compare_runs([plain.path, both.path])


def test_a_run_that_blew_up_is_left_out_of_a_ranking_and_of_a_law(small, tmp_path):
    for name, lr in {"sound": 0.01, "blown": 3}.items():
        run = api.train(*small, "optimizer=adamw", f"optimizer.lr={lr}", "train.steps=6", f"run.dir={tmp_path}/{name}")
        assert run.status == "finished"
    assert [group.diverged for group in compare_runs([tmp_path]).groups] == [0, 1]
    assert len(read_results(tmp_path).points) == 1
    with pytest.raises(UserError, match=r"No run can be fitted.*far worse than guessing"):
        read_results(tmp_path / "blown")
