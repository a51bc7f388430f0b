"""No output replaces an input or other work of the user's, or becomes part of the data."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest

import lmexp as api
from lmexp.commands import compare, export, ladder, scaling
from lmexp.errors import UserError
from lmexp.store.outputs import check_output

QUESTION = json.dumps({"goal": "Open it", "sol1": "pull", "sol2": "sing", "label": 0}) + "\n"


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(small, tmp_path_factory):
    return api.train(*small, "train.steps=1", f"run.dir={tmp_path_factory.mktemp('outputs') / 'run'}").path


@pytest.mark.parametrize("name", ["points.csv", "link.html", "hard.html", "new/../points.csv", ".", "points.csv/a"])
def test_a_page_is_refused_before_any_work(name, run, capsys):
    Path("points.csv").write_text("mine")
    Path("link.html").symlink_to("points.csv")
    Path("hard.html").hardlink_to("points.csv")
    for command, arguments in ((scaling, ["points.csv"]), (compare, [str(run)]), (ladder, [])):
        with pytest.raises(UserError, match="--html"):
            command.main([*arguments, "--html", name])
    assert Path("points.csv").read_text() == "mine" and not capsys.readouterr().out


def test_a_page_replaces_an_earlier_page_and_nothing_of_a_runs(run):
    for _ in range(2):
        compare.main([str(run), "--html", str(run / "page.html")])
    for name in "metrics.jsonl", "checkpoints/step_1/page.html":
        with pytest.raises(UserError, match="part of a run"):
            compare.main([str(run), "--html", str(run / name)])
    with pytest.raises(UserError, match="part of a run"):
        export.main([str(run), str(run / "checkpoints/step_1/out")])


def test_answers_replace_only_earlier_answers(run, small):
    Path("questions").mkdir()
    Path("questions/a.jsonl").write_text(QUESTION)
    Path("hard.jsonl").hardlink_to("questions/a.jsonl")
    piqa = ["eval=piqa", "eval.piqa.path=questions"]
    for _ in range(2):
        api.evaluate(run, *piqa, "eval.piqa.answers_file=answers.jsonl")
    for name in "questions/a.jsonl", "hard.jsonl", "questions/new.jsonl", run / "result.json":
        with pytest.raises(UserError, match="answers_file"):
            api.evaluate(run, *piqa, f"eval.piqa.answers_file={name}")
    assert Path("questions/a.jsonl").read_text() == QUESTION

    api.train(*small, *piqa, "eval.piqa.answers_file=answers.jsonl", "train.steps=1", "run.dir=parent")
    answers = Path("answers.jsonl").read_text()
    api.fork("parent", "train.steps=2")
    assert Path("answers.jsonl").read_text() == answers


def test_the_jobs_of_a_sweep_do_not_share_an_answers_file(lmexp, small):
    Path("a.jsonl").write_text(QUESTION)
    piqa = ["eval=piqa", "eval.piqa.path=a.jsonl", "eval.piqa.answers_file=answers.jsonl"]
    assert "Another job also writes" in lmexp("-m", *small, *piqa, "seed=0,1", status=2).stderr


def test_a_run_is_not_put_among_its_data(small):
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("some words " * 500)
    Path("link").symlink_to("texts")
    with pytest.raises(UserError, match="would be read as data"):
        api.train(*small, "data.path=texts", "run.dir=link/run")
    assert not Path("texts/run").exists()


@pytest.mark.parametrize(
    ("source", "is_read"), [(".", True), ("**/*.jsonl", True), ("*/*/*", True), ("*.jsonl", False), ("**/*.txt", False)]
)
def test_a_glob_covers_a_run_only_if_it_matches_its_files(source, is_read):
    config = {"data": {"sources": {"a": {"path": [source]}}}}
    check_output("run.dir", Path(".hidden/a"), config, is_folder=True)
    with pytest.raises(UserError) if is_read else nullcontext():
        check_output("run.dir", Path("runs/a"), config, is_folder=True)
