"""A folder's small files, edited, damaged or out of reach. What can be derived is, and nothing false is told."""

import json
import shutil
import tracemalloc
from pathlib import Path

import pytest

from lmexp.compare import compare_runs
from lmexp.errors import RunError
from lmexp.store import RunFolder
from lmexp.store.checkpoint import list_checkpoints
from lmexp.store.metrics import Ranking, Records
from lmexp.training.checkpointing import expired
from tests.experiments import assert_identical, read_result
from tests.harness import Command, read_metrics

pytestmark = pytest.mark.full

FIRST_RELEASE = Path(__file__).parents[1] / "stored" / "v1"


@pytest.fixture(scope="module")
def experiment(small):
    return [*small, "train.steps=4", "checkpoint.every=1", "eval.loss.every=2"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory, experiment):
    lmexp = Command(tmp_path_factory.mktemp("originals"))
    lmexp(*experiment, "run.dir=whole")
    lmexp(*experiment, "run.dir=half", "train.stop_at=2")
    return lmexp.folder


@pytest.fixture
def half(originals, tmp_path):
    return shutil.copytree(originals / "half", tmp_path / "half")


@pytest.fixture
def whole(originals, tmp_path):
    return shutil.copytree(originals / "whole", tmp_path / "whole")


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", ["resume", "fork", "eval", "reproduce"])
def test_an_edited_experiment_is_refused(lmexp, half, command):
    replace_in(half / "config.yaml", "lr: 0.02", "lr: 0.5")
    assert "optimizer.lr: 0.02 -> 0.5" in lmexp(command, half, status=2).stderr


def test_an_edit_to_a_run_of_the_first_release_is_noticed_too(lmexp):
    run = shutil.copytree(FIRST_RELEASE / "native", lmexp.folder / "run")
    replace_in(run / "config.yaml", "lr: 0.02", "lr: 0.5")
    assert "has been edited" in lmexp("resume", run, f"data.path={FIRST_RELEASE / 'tides.jsonl'}", status=2).stderr
    assert "has been edited" in lmexp("export", run, "out").stderr


def test_how_a_run_is_carried_out_may_be_edited(lmexp, half):
    replace_in(half / "config.yaml", "micro_batch_size: null", "micro_batch_size: 2")
    assert "4 x 2 rows" in lmexp("resume", half).stdout


@pytest.mark.parametrize("kept", [None, 0, 0.31, 0.9])
def test_a_lost_or_truncated_config_is_restored(lmexp, experiment, half, originals, kept):
    text = (half / "config.yaml").read_text()
    (half / "config.yaml").write_text(text[: int(len(text) * kept)]) if kept is not None else (
        half / "config.yaml"
    ).unlink()
    assert "optimizer.lr: 0.02 -> 0.5" in lmexp(*experiment, "optimizer.lr=0.5", "run.dir=half", status=2).stderr
    assert "config.yaml is missing or damaged" in lmexp("resume", half).stderr
    assert_identical(half, originals / "whole")


@pytest.mark.parametrize("line", [b'{"step": 1, "tra\x00\x00', b"\xff\xfe", b"[]", b'{"step": null}'])
def test_a_damaged_line_of_metrics_is_named_and_left_out(lmexp, half, line):
    _, second = (half / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (half / "metrics.jsonl").write_bytes(line + b"\n" + second)
    assert lmexp("resume", half).stderr.count("metrics.jsonl:1 is damaged") == 1
    assert read_metrics(half, "step") == [2, 3, 4]


@pytest.mark.parametrize("text", ["", "[]", '{"status": "fin'])
def test_a_damaged_result_is_written_again(lmexp, whole, originals, text):
    (whole / "result.json").write_text(text)
    assert lmexp("resume", whole).stderr.count("result.json is damaged") == 1
    assert read_result(whole) == read_result(originals / "whole")


def test_a_finished_run_without_checkpoints_says_so_and_stays_as_it_is(lmexp, experiment, whole):
    shutil.rmtree(whole / "checkpoints")
    before = contents(whole)
    for arguments in (["resume", whole], [*experiment, "run.dir=whole"]):
        assert "has been deleted" in lmexp(*arguments).stderr
    assert "its checkpoints are gone" in lmexp("export", whole, "out", status=2).stderr
    assert contents(whole) == before


@pytest.mark.parametrize("name", ["manifest.json", "__0_0.distcp"])
def test_a_checkpoint_that_cannot_be_read_for_now_is_left_alone(lmexp, half, name):
    file = half / "checkpoints" / "step_2" / name
    file.unlink()
    file.symlink_to("/proc/self/mem")  # a file whose first byte gives an I/O error, also to root
    assert f"Cannot read {file}" in lmexp("resume", half, status=1).stderr
    assert sorted(path.name for path in (half / "checkpoints").iterdir()) == ["step_1", "step_2"]
    assert read_metrics(half, "step") == [1, 2]


def test_nor_does_it_expire(whole):
    oldest, *_ = checkpoints = list_checkpoints(whole / "checkpoints")
    (oldest.path / "manifest.json").unlink()
    (oldest.path / "manifest.json").mkdir()
    with pytest.raises(RunError):
        oldest.verify()
    assert expired(checkpoints, keep=1, ranking=Ranking("val/loss")) == []


@pytest.mark.parametrize("name", ["provenance.json", "config*.yaml"])
def test_one_bad_run_does_not_stop_a_comparison(lmexp, whole, name):
    for file in shutil.copytree(whole, lmexp.folder / "bad").glob(name):
        file.write_text("{")
    report = lmexp("compare", ".", "--json").json
    assert [run["folder"] for group in report["groups"] for run in group["runs"]] == [str(whole)]
    assert f"bad/{name.replace('*', '')}" in report["warnings"][0]


def test_nor_does_a_folder_that_cannot_be_listed(whole, monkeypatch):
    def refusing(folder, iterdir=Path.iterdir):
        if folder.name == "private":  # root could read it whatever its mode
            raise PermissionError(13, "Permission denied")
        return iterdir(folder)

    (whole.parent / "private").mkdir()
    monkeypatch.setattr(Path, "iterdir", refusing)
    comparison = compare_runs([whole.parent])
    assert len(comparison.trials) == 1 and "private, which cannot be read" in comparison.warnings[0]


@pytest.mark.parametrize("command", ["fork half run.dir=run", "fork half run.dir=run train.stop_at=3", "resume run"])
def test_a_result_holds_no_score_of_earlier_weights(lmexp, half, command):
    if command.startswith("resume"):
        half.rename(lmexp.folder / "run")
    lmexp(*command.split(), "eval=none")
    assert len(read_metrics(lmexp.folder / "run", "val/loss")) == 1
    assert "val/loss" not in read_result(lmexp.folder / "run")["metrics"]
    assert compare_runs([lmexp.folder / "run"]).trials[0].value("val/loss") is None


def test_rewinding_and_finishing_hold_one_record_at_a_time(half):
    record = read_metrics(half)[-1]
    (half / "metrics.jsonl").write_text("".join(json.dumps(record | {"step": n}) + "\n" for n in range(1, 3001)))
    folder = RunFolder(half)
    tracemalloc.start()
    folder.rewind(2999, Records(folder.metrics_path, 2999))
    assert folder.write_result("stopped")["step"] == 2999
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < folder.metrics_path.stat().st_size / 4
