"""`resume`, `fork`, `reproduce` and `init_from`, each from one stopped run."""

import json
import shutil

import pytest
import yaml

from tests.experiments import assert_identical, read_result, write_documents
from tests.harness import Command, read_checkpoint, read_metrics


@pytest.fixture(scope="module")
def experiment(small):
    return [*small, "tokenizer=chars", "train.steps=8", "checkpoint.keep_every=2", "schedule=constant"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory, experiment):
    lmexp = Command(tmp_path_factory.mktemp("originals"))
    lmexp(*experiment, "run.dir=whole")
    lmexp(*experiment, "run.dir=half", "train.stop_at=4")
    return lmexp.folder


@pytest.fixture
def half(originals, tmp_path):
    return shutil.copytree(originals / "half", tmp_path / "half")


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("optimizer.lr=0.5", "optimizer.lr: 0.02 -> 0.5"),
        ("precision=bf16", "precision"),
        ("train.epochs=3", "train.steps"),
    ],
)
def test_a_changed_experiment_is_refused_with_the_difference(lmexp, half, change, shown):
    before = {path: path.read_bytes() for path in half.glob("*.*")}
    refusal = lmexp("resume", half, change, status=2).stderr
    assert shown in refusal and f"lmexp fork {half}" in refusal
    assert before == {path: path.read_bytes() for path in half.glob("*.*")}


def test_data_is_known_by_its_contents(lmexp, half, originals):
    write_documents(lmexp.folder / "other.jsonl", seed=1)
    assert "training data has changed" in lmexp("resume", half, "data.path=other.jsonl", status=2).stderr
    write_documents(lmexp.folder / "same.jsonl")
    lmexp("resume", half, "data.path=same.jsonl")
    assert_identical(half, originals / "whole")


def test_resume_drops_a_device_count_that_the_new_layout_cannot_use(lmexp, half):
    lmexp("resume", half, "parallel=ddp", "hw.devices=2", "train.stop_at=5")
    assert "1 process" in lmexp("resume", half, "parallel=single").stdout
    assert read_result(half)["status"] == "finished"


def test_a_fork_without_changes_is_its_parent(lmexp, originals):
    lmexp("fork", originals / "whole", "--step", 2, "run.dir=fork")
    assert_identical(lmexp.folder / "fork", originals / "whole")
    assert json.loads((lmexp.folder / "fork" / "provenance.json").read_text())["parent"]["step"] == 2
    assert lmexp("reproduce", "fork", "--json").json["compared_steps"] == 6


def test_a_fork_cools_down_and_outlives_its_parent(lmexp, half):
    cool_down = ["schedule=wsd", "schedule.warmup_steps=0", "schedule.decay_fraction=0.5", "optimizer.lr=0.01"]
    lmexp("fork", half, *cool_down, "run.dir=fork", "train.stop_at=5")
    shutil.rmtree(half)
    lmexp("resume", "fork")
    rates = read_metrics(lmexp.folder / "fork", "train/lr")
    assert rates[3] == 0.02 and rates[4] <= 0.01 and rates[4:] == sorted(set(rates[4:]), reverse=True)


def test_a_fork_says_that_its_rate_jumps_and_that_a_warm_up_is_over(lmexp, half):
    said = lmexp("fork", half, "schedule=linear", "schedule.warmup_steps=3", "run.dir=fork").output
    assert read_metrics(lmexp.folder / "fork", "train/lr")[3:5] == pytest.approx([0.02, 0.02 * 4 / 6])
    assert "jumps from 0.02 at step 4 to 0.0133 at step 5" in said and "schedule.warmup ends at step 3" in said
    assert "Muon at a rate of 0.02 (AdamW 0.003)" in said
    assert "jumps" not in lmexp("fork", half, "schedule=wsd", "schedule.decay_fraction=0.5", "run.dir=smooth").output


@pytest.mark.parametrize("change", ["train.batch_size=4", "seed=1"])
def test_a_fork_announces_the_passes_that_it_will_make(lmexp, half, change):
    summary = lmexp("fork", half, change, "run.dir=fork").stdout
    assert f" {read_metrics(lmexp.folder / 'fork', 'epoch')[-1]:.3g} passes;" in summary


def test_a_fork_may_change_optimizer_and_method(lmexp, half):
    lmexp("fork", half, "optimizer=adamw", "sync=diloco", "sync.diloco.every=2", "run.dir=fork")
    state = read_checkpoint(lmexp.folder / "fork", "replica_1/optimizer/")
    assert {int(value) for name, value in state.items() if name.endswith("/step")} == {4}


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("model.heads=2", "model.heads: 4 -> 2"),
        ("train.steps=4", "above 4"),
        ("train.steps=6,7", "train.steps=6,7 lists several values"),
        ("seed=1 train.epochs=3", "give train.steps"),
    ],
)
def test_a_fork_that_cannot_work_is_refused(lmexp, half, change, shown):
    assert shown in lmexp("fork", half, *change.split(), status=2).stderr


def test_reproduce_uses_the_frozen_config_alone(lmexp, originals):
    report = lmexp("reproduce", originals / "whole", "--json").json
    assert (report["compared_steps"], report["first_difference"]) == (8, None)
    assert not any(report["changes"].values())
    saved_on_windows = b"\xef\xbb\xbf" + (originals / "whole" / "config.yaml").read_bytes().replace(b"\n", b"\r\n")
    (lmexp.folder / "frozen.yaml").write_bytes(saved_on_windows)
    lmexp("reproduce", "frozen.yaml", "run.dir=again")
    assert_identical(lmexp.folder / "again", originals / "whole")


def test_reproduce_names_the_first_step_that_differs_and_what_changed(lmexp, half):
    provenance = json.loads((half / "provenance.json").read_text())
    provenance["packages"]["torch"] = "1.0"
    provenance["code"]["lmexp"] = "older"
    (half / "provenance.json").write_text(json.dumps(provenance))
    output = lmexp("reproduce", half, "train.clip_norm=1e-9").stdout
    assert "First difference at step 2" in output  # the first step's record comes before its update
    assert all(change in output for change in ("train.clip_norm", "packages.torch: '1.0'", "code.lmexp: 'older'"))
    write_documents(lmexp.folder / "other.jsonl", count=400)
    assert lmexp("reproduce", half, "data.path=other.jsonl", "--json").json["changes"]["data"]


def test_the_frozen_config_holds_what_auto_chose(lmexp):
    lmexp("train.steps=1", "model.width=16", "eval=none", "run.dir=run", "run.sample_tokens=0")
    config = yaml.safe_load((lmexp.folder / "run" / "config.yaml").read_text())
    assert config["precision"] in ("fp32", "bf16_mixed")
    assert config["tokenizer"]["_target_"] == "lmexp.data.Bytes"
    assert (config["model"]["vocab_size"], config["sync"]["replicas"]) == (257, 1)


def test_init_from_a_run_takes_its_weights_and_tokenizer(lmexp, small, half):
    lmexp(
        *small,
        f"init_from={half}",
        "optimizer=sgd",
        "optimizer.lr=1e-30",
        "train.steps=1",
        "parallel=fsdp",
        "run.dir=run",
    )
    ours, theirs = read_checkpoint(lmexp.folder / "run"), read_checkpoint(half)
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
    assert yaml.safe_load((lmexp.folder / "run" / "config.yaml").read_text())["init_from"].endswith("step_4")
    assert "another tokenizer" in lmexp(*small, f"init_from={half}", "tokenizer=bytes", status=2).stderr


@pytest.mark.parametrize("command", [["eval"], ["generate"], ["export", "out"]], ids=lambda command: command[0])
def test_a_step_that_contradicts_the_checkpoint_is_refused(lmexp, half, command):
    name, *rest = command
    assert "is not of step 2" in lmexp(name, half / "checkpoints" / "step_4", *rest, "--step", 2, status=2).stderr


def test_permanent_checkpoints_outlive_the_setting(lmexp, half):
    lmexp("resume", half, "checkpoint.keep_every=null", "checkpoint.every=1", "checkpoint.keep=1")
    assert sorted(path.name for path in (half / "checkpoints").iterdir()) == ["step_2", "step_4", "step_8"]


@pytest.mark.full
@pytest.mark.parametrize("source", ["fork", "init_from", "export"])
def test_a_model_key_that_is_overridden_by_name_is_meant(lmexp, experiment, half, source):
    if source == "export":
        lmexp("export", half, "out")
    weights = {"fork": [], "init_from": [f"init_from={half}"], "export": ["init_from=out"]}[source]
    command = [*experiment, *weights, "train.steps=2"] if weights else ["fork", half, "train.steps=6"]
    lmexp(*command, "run.dir=same")
    lmexp(*command, "model.rotary_base=500000", "run.dir=longer", "parallel=ddp")
    same, longer = (read_metrics(lmexp.folder / name, "train/loss")[-2] for name in ("same", "longer"))
    assert 1e-6 < abs(longer - same) < 0.1

    frozen = yaml.safe_load((lmexp.folder / "longer" / "config.yaml").read_text())
    for meant, status in ((frozen["run"]["model_overrides"], 0), ([], 2)):  # the second as if a preset had set it
        frozen["run"]["model_overrides"] = meant
        (lmexp.folder / "frozen.yaml").write_text(yaml.dump(frozen))
        assert ("model.rotary_base" in lmexp("reproduce", "frozen.yaml", status=status).stderr) == bool(status)


def test_a_plan_counts_a_forks_passes_from_its_parents_place(lmexp, experiment, half):
    fork = [*experiment, f"fork_from={half}", "train.batch_size=2"]
    lmexp(*fork, "run.dir=fork")
    assert lmexp("plan", *fork, "--json").json["passes"] == read_metrics(lmexp.folder / "fork", "epoch")[-1]
