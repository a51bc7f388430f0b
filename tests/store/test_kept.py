"""A run outlives the runs and folders that it took weights from."""

import errno
import shutil
from pathlib import Path

import pytest

from lmexp.store import RunFolder
from lmexp.store.kept import keep, with_kept
from tests.experiments import assert_identical
from tests.harness import Command, read_metrics
from tests.tuning.support import saved_model

STEPS = ["train.steps=6", "checkpoint.keep=1", "optimizer=sgd"]
CHILDREN = {
    "adapter": ["adapter=lora", "init_from=parent"],
    "tuned": ["init_from=parent"],
    "student": ["objective=distill", "objective.teacher=parent"],
}


@pytest.fixture(scope="module")
def paused(tmp_path_factory, small):
    lmexp = Command(tmp_path_factory.mktemp("paused"))
    lmexp(*small, *STEPS, "train.stop_at=2", "run.dir=parent")
    return lmexp.folder / "parent"


@pytest.mark.full
@pytest.mark.parametrize("kind", [*CHILDREN, "fork"])
def test_a_run_survives_its_source_training_on_and_being_deleted(lmexp, small, paused, kind):
    shutil.copytree(paused, lmexp.folder / "parent")
    command = [*small, *STEPS, *CHILDREN[kind]] if kind in CHILDREN else ["fork", "parent", "optimizer.lr=0.05"]
    lmexp(*command, "train.stop_at=4", "run.dir=child")
    lmexp("resume", "parent")
    assert not (lmexp.folder / "parent/checkpoints/step_2").exists()
    if kind != "fork":
        assert "continuing after step 4" in lmexp(*command, "train.stop_at=5", "run.dir=child").stdout

    shutil.rmtree(lmexp.folder / "parent")
    (lmexp.folder / "child").rename(lmexp.folder / "moved")
    lmexp("resume", "moved")
    replayed = lmexp("replay", "moved", "--step", "3", "--json").json
    assert replayed["loss"] == pytest.approx(replayed["logged_loss"], rel=1e-6)
    lmexp("reproduce", "moved", "run.dir=again")
    assert_identical(lmexp.folder / "again", lmexp.folder / "moved")
    shutil.rmtree(lmexp.folder / "moved")
    lmexp("export", "again", "out")
    assert "kept" not in (lmexp.folder / "again/config.yaml").read_text().replace(str(lmexp.folder), "")


def test_an_adapter_on_an_adapter_keeps_the_folder_under_both(lmexp, small):
    saved_model(lmexp.folder / "folder")
    (lmexp.folder / "folder" / "notes.env").write_text("private")
    data = [each for each in small if not each.startswith("model.")]
    lmexp(*data, "model=hf", "model.name=folder", "adapter=lora", "train.steps=1", "run.dir=first")
    scores = lmexp("eval", "first", "--json").json
    shutil.rmtree(lmexp.folder / "folder")
    lmexp(*data, "adapter=lora", "init_from=first", "train.steps=1", "optimizer.lr=0", "run.dir=second")
    shutil.rmtree(lmexp.folder / "first")
    assert lmexp("eval", "second", "--json").json == pytest.approx(scores)
    assert not list(lmexp.folder.rglob("notes.env"))


def test_a_source_that_was_trained_anew_makes_another_experiment(lmexp, small, paused):
    shutil.copytree(paused, lmexp.folder / "parent")
    lmexp(*(command := [*small, "train.steps=1", "init_from=parent", "run.dir=child"]))
    shutil.rmtree(lmexp.folder / "parent")
    lmexp(*small, "train.steps=2", "seed=1", "run.dir=parent")
    assert "init_from now holds other weights" in lmexp(*command, status=2).output


@pytest.mark.full
def test_a_sweeps_new_jobs_start_where_its_others_did(lmexp, small, paused):
    shutil.copytree(paused, lmexp.folder / "parent")
    sweep = ["-m", *small, "train.steps=1", "init_from=parent", "run.dir=sweep"]
    lmexp(*sweep, "seed=0,1")
    lmexp("resume", "parent")
    assert lmexp(*sweep, "seed=1,2").stdout.count("has already finished") == 1
    assert RunFolder(lmexp.folder / "sweep/seed=2").config["init_from"].endswith("parent/checkpoints/step_2")


def test_an_adapter_under_another_rope_base_starts_a_run_and_has_no_peft_form(lmexp, small, paused):
    data = [each for each in small if not each.startswith("model.")]
    lmexp(*data, f"init_from={paused}", "adapter=lora", "model.rotary_base=5", "train.steps=1", "run.dir=long")
    lmexp(*data, "init_from=long", "train.steps=1", "run.dir=next")
    after, before = (read_metrics(lmexp.folder / run, "val/loss") for run in ("long", "next"))
    assert before[0] == pytest.approx(after[-1], rel=1e-5)
    assert "without --adapter" in lmexp("export", "long", "out", "--adapter", status=2).output


def test_a_fork_does_not_validate_on_what_its_parent_trained_on(lmexp, paused):
    assert "this run starts from those weights" in lmexp("fork", paused, "data.val_fraction=0.5", status=2).output


@pytest.mark.full
def test_a_folder_that_was_saved_again_is_told_apart(lmexp, small):
    command = [*(each for each in small if not each.startswith("model.")), "model=hf", "model.name=folder"]
    saved_model(lmexp.folder / "folder")
    lmexp(*command, "train.steps=1", "run.dir=runs/first")
    shutil.rmtree(lmexp.folder / "folder")
    other = saved_model(lmexp.folder / "folder")
    other.model.norm.weight.data += 1
    other.save_pretrained(lmexp.folder / "folder")
    lmexp(*command, "train.steps=1", "run.dir=runs/second")
    assert "model.name now holds" in lmexp(*command, "train.steps=1", "run.dir=runs/first", status=2).output
    assert list(lmexp("diff", "runs/first", "runs/second", "--json").json["data"]) == [
        f"weights in {lmexp.folder}/folder"
    ]
    assert [group["n"] for group in lmexp("compare", "runs", "--json").json["groups"]] == [1, 1]


def test_weights_are_linked_or_else_copied_once_for_a_sweep(paused, tmp_path, monkeypatch):
    config = RunFolder(paused).config | {"init_from": str(paused / "checkpoints/step_2")}

    def kept_by(run):
        keep(config, run, with_ancestors=False)
        return Path(with_kept(config, run)["init_from"], "__0_0.distcp")

    def link_within_the_sweep(target, source, link=Path.hardlink_to):
        if not source.is_relative_to(tmp_path):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        link(target, source)

    original = Path(config["init_from"], "__0_0.distcp")
    assert kept_by(tmp_path / "near" / "run").samefile(original)
    monkeypatch.setattr(Path, "hardlink_to", link_within_the_sweep)
    first, second = (kept_by(tmp_path / "far" / job) for job in "ab")
    assert first.samefile(second) and not first.samefile(original) and first.read_bytes() == original.read_bytes()
