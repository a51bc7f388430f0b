"""The manual's examples work as they are written."""

import re
import shlex
from pathlib import Path

import pytest

from tests.experiments import read_result
from tests.harness import read_metrics

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_in(page):
    blocks = re.findall(r"```(?:bash|sh)\n(.*?)```", page.read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"lmexp\b", line)]


@pytest.mark.slow
def test_the_worked_example(lmexp):
    page = ROOT / "docs" / "extending.md"
    for name, text in re.findall(r"`(mine/\S+)`\n\n```\w+\n(.*?)```", page.read_text(), re.DOTALL):
        (lmexp.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (lmexp.folder / name).write_text(text)
    for command in commands_in(page):
        lmexp(*command)
    (run,) = (lmexp.folder / "runs").iterdir()
    losses = read_metrics(run, "train/loss")
    assert losses[-1] < losses[0] / 2
    assert 0 < read_result(run)["metrics"]["surprise/nats"] < 7 * losses[0] / 2
    assert lmexp("reproduce", run, "--json").json["first_difference"] is None  # with no --config-dir


@pytest.mark.slow
def test_the_commands_about_runs(lmexp):
    first, *others = commands_in(ROOT / "docs" / "runs.md")
    lmexp(*first, "model.width=16", "model.layers=1", "data.seq_len=16", "eval.loss.limit=4", "run.sample_tokens=0")
    outputs = [lmexp(*command).stdout for command in others]
    assert "All 20 steps" in outputs[-1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
