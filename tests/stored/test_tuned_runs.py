"""Runs that 0.2.0 wrote under its own defaults, which go on with the settings that they had."""

import json
import shutil
from pathlib import Path

import pytest

from lmexp.scaling import read_results, study_of
from tests.harness import Command, read_metrics
from tests.stored.recipes import digest_of_export, environment
from tests.stored.tuning_recipes import END, LADDER, MADE_IN, PAUSE, RECIPES, command

STORED = Path(__file__).parent / "v1-0.2.0"
README = (Path(__file__).parents[2] / "README.md").read_text()
EXPECTED = json.loads((STORED / "expected.json").read_text())
each_run = pytest.mark.parametrize("name", RECIPES)


@pytest.fixture
def lmexp(tmp_path, monkeypatch):
    """The command, in a copy of the folder that reads as if the runs had been made there."""
    folder = shutil.copytree(STORED, tmp_path / "stored")
    for variable, value in environment(folder).items():
        monkeypatch.setenv(variable, value)
    settle(folder, folder)
    return Command(folder)


def settle(runs, home):
    for file in runs.rglob("config*.yaml"):
        file.write_text(file.read_text().replace(MADE_IN, str(home)))


def assert_same_curve(run, name):
    """Within the rounding of another processor, and in the metrics that there were then."""
    for ours, theirs in zip(read_metrics(run), EXPECTED[name]["metrics"], strict=True):
        for key, value in theirs.items():
            assert ours[key] == (value if isinstance(value, str) else pytest.approx(value, rel=2e-5, abs=1e-6)), key


@pytest.mark.full
@each_run
def test_it_exports_forks_and_resumes_as_it_did(lmexp, name):
    lmexp("export", name, "out")
    assert digest_of_export(lmexp.folder / "out") == EXPECTED[name]["export"]
    lmexp("fork", name, "run.dir=fork", f"train.stop_at={END}")
    assert_same_curve(lmexp.folder / "fork", name)
    assert f"continuing after step {PAUSE}" in lmexp("resume", name, f"train.stop_at={END}").stdout
    assert_same_curve(lmexp.folder / name, name)


@pytest.mark.full
@each_run
def test_the_command_that_made_it_goes_on_with_it(lmexp, name):
    assert f"continuing after step {PAUSE}" in lmexp(*command(name), f"run.dir={name}", f"train.stop_at={END}").stdout
    assert_same_curve(lmexp.folder / name, name)


@pytest.mark.full
def test_a_ladder_is_read_whole_and_knows_its_runs(lmexp):
    shutil.unpack_archive(STORED / "ladder.tar.xz", lmexp.folder, filter="data")
    settle(lmexp.folder / "ladder", lmexp.folder)
    runs = sorted(lmexp.folder.glob("ladder/*/*/result.json"))
    results = [each.read_text() for each in runs]
    (fit,) = lmexp(*LADDER, "--json").json["fits"]
    assert fit["runs"] == 20
    assert [each.read_text() for each in sorted(lmexp.folder.glob("ladder/*/*/result.json"))] == results
    assert "choose another run.dir" in lmexp(*LADDER, "--variant", "model.activation=relu", status=2).output

    # Its runs still get a verdict, here against themselves.
    record = json.loads((file := lmexp.folder / "ladder" / "ladder.json").read_text())
    file.write_text(json.dumps(record | {"variants": [*record["variants"], record["variants"][0] | {"name": "copy"}]}))
    _, copy = lmexp("scaling", "ladder", "--json").json["fits"]
    assert (copy["verdict"], copy["compute_multiplier"]) == ("within noise", pytest.approx(1))


def test_a_ladders_record_gives_the_verdict_that_the_readme_shows():
    study = study_of(read_results(STORED.with_name("ladder-v2")))
    (flops,), (clock,) = study.verdicts.values(), study.by_the_clock.values()
    for cost, verdict in (("FLOPs", flops), ("training time", clock)):
        row = "| {} | {:.2f} ({:.2f} to {:.2f}) | {} |"
        assert row.format(cost, verdict.multiplier.value, *verdict.multiplier.interval, verdict.words) in README
