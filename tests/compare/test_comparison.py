from contextlib import nullcontext

import numpy as np
import pytest
from scipy import stats

from lmexp.compare import compare_runs
from lmexp.errors import UserError
from lmexp.store import RunFolder

LOSSES = {0.1: [2.31, 2.52, 2.40], 0.01: [2.10, 2.33, 2.18], 0.001: [2.13, 2.31, 2.22]}


@pytest.fixture
def grid(write_run, sweep):
    for lr, losses in LOSSES.items():
        for seed, loss in enumerate(losses):
            write_run(loss, seed, {"optimizer.lr": lr})
    return sweep


def report(*folders, **options):
    return compare_runs(folders, **options).as_json()


def settings(folder, **options):
    return [group["settings"] for group in report(folder, **options)["groups"]]


def test_statistics_equal_scipys(grid):
    groups = report(grid)["groups"]
    assert [group["settings"] for group in groups] == [{"optimizer.lr": lr} for lr in (0.01, 0.001, 0.1)]
    for group in groups:
        described = stats.describe(LOSSES[group["settings"]["optimizer.lr"]])
        assert (group["n"], group["mean"], group["std"] ** 2) == pytest.approx(
            (described.nobs, described.mean, described.variance), rel=1e-12
        )
    for group in groups[1:]:
        differences = np.subtract(LOSSES[group["settings"]["optimizer.lr"]], LOSSES[0.01])
        assert group["gap"]["difference"] == pytest.approx(differences.mean())  # test_gaps.py checks the intervals
    # The seeds' spread hides the gap of 0.1 unless they are paired.
    assert [group["gap"] and group["gap"]["within_noise"] for group in groups] == [None, True, False]
    assert report(grid)["warnings"] == []


def test_runs_are_paired_by_seed_and_not_by_order(write_run, sweep):
    for seed, loss in {0: 1.0, 1: 2.0, 2: 3.0}.items():
        write_run(loss, seed, {"a": "best"})
    for seed, loss in {5: 9.0, 2: 3.5, 0: 1.5}.items():
        write_run(loss, seed, {"a": "other"})
    gap = report(sweep)["groups"][1]["gap"]
    assert gap == {"difference": 0.5, "low": 0.5, "high": 0.5, "paired_seeds": 2, "within_noise": False}


def test_without_shared_seeds_the_interval_is_welchs(write_run, sweep):
    best, other = [1.0, 1.2, 1.1], [1.5, 1.9]
    for seed, loss in enumerate(best + other):
        write_run(loss, seed, {"a": loss in best})
    gap = report(sweep)["groups"][1]["gap"]
    expected = stats.ttest_ind(other, best, equal_var=False).confidence_interval()
    assert (gap["low"], gap["high"], gap["paired_seeds"]) == pytest.approx((*expected, 0))


@pytest.mark.parametrize(("seeds", "within_noise"), [([0], None), ([0, 1], True)])
def test_equal_results(write_run, sweep, seeds, within_noise):
    for layout in ("ddp", "fsdp"):
        for seed in seeds:
            write_run(2.0 + seed, seed, choices={"parallel": layout})
    assert report(sweep)["groups"][1]["gap"]["within_noise"] is within_noise


def test_direction_follows_the_metric_unless_given(grid):
    assert settings(grid, metric="piqa/acc")[0] == {"optimizer.lr": 0.1}
    assert settings(grid, metric="piqa/acc", higher_is_better=False)[0] == {"optimizer.lr": 0.01}


def test_a_changed_group_shows_as_its_option(write_run, sweep):
    muon = {"optimizer._target_": "Muon", "optimizer.lr": 0.02, "optimizer.adamw.lr": 3e-4}
    write_run(1, derived=muon, choices={"optimizer": "muon", "model": "tiny"})
    adamw = {"optimizer._target_": "AdamW", "optimizer.lr": 1e-3}
    write_run(2, derived=adamw, choices={"optimizer": "adamw", "model": "tiny"})
    assert settings(sweep) == [{"optimizer": "muon"}, {"optimizer": "adamw"}]
    assert report(sweep)["also_differ"] == []


def test_a_derived_key_is_named_but_is_no_setting(write_run, sweep):
    for width in (32, 64):
        for seed in (0, 1):
            write_run(width, seed, {"model.width": width}, {"model.mlp_width": 4 * width, "data.seed": seed})
    assert settings(sweep) == [{"model.width": 32}, {"model.width": 64}]
    assert report(sweep)["also_differ"] == ["model.mlp_width"]


def test_a_path_built_from_the_seed_does_not_split_a_group(write_run, sweep):
    for seed in (0, 1):
        write_run(1, seed, derived={"init_from": f"base/{seed}"}, overrides=["init_from=base/${seed}"])
    assert [group["n"] for group in report(sweep)["groups"]] == [2]


def test_forks_of_each_seeds_own_parent_form_a_group_for_each_step(write_run, sweep):
    for seed in (0, 1):
        for step in (10, 20):
            write_run(step, seed, derived={"fork_from": f"base/seed={seed}/checkpoints/step_{step}"})
    assert [(group["n"], group["mean"]) for group in report(sweep)["groups"]] == [(2, 10), (2, 20)]


def test_a_seed_that_was_resumed_under_another_layout_stays_in_its_group(write_run, sweep):
    write_run(1, 0, derived={"hw.devices": 4})
    write_run(1, 1, derived={"hw.devices": 8})
    assert (settings(sweep), report(sweep)["also_differ"]) == ([{}], ["hw.devices"])


def test_a_difference_made_in_a_file_is_never_taken_for_seed_noise(write_run, sweep):
    write_run(1, seed=0, derived={"optimizer.lr": 0.1, "train.steps": 5})
    write_run(2, seed=1, derived={"optimizer.lr": 0.2, "train.steps": 5})
    assert settings(sweep) == [{"optimizer.lr": 0.1}, {"optimizer.lr": 0.2}]


def test_runs_that_did_not_finish_stay_visible_and_are_not_counted(write_run, sweep):
    write_run(2.0, 0, {"a": "x"})
    write_run(None, 1, {"a": "x"}, status="diverged")
    write_run(0.1, 0, {"a": "y"}, status=None)
    write_run(0.1, 1, {"a": "y"}, status="stopped")
    write_run(None, 2, {"a": "y"}, status="failed", steps=0)
    write_run(None, 3, {"a": "y"})
    result = report(sweep)
    assert [(group["n"], group["mean"]) for group in result["groups"]] == [(1, 2.0), (0, None)]
    statuses = [run["status"] for run in result["groups"][1]["runs"]]
    assert statuses == ["unfinished", "stopped", "failed", "finished"]
    assert "1 of 2 runs diverged" in result["warnings"][0]


def test_a_repeated_seed_counts_once(write_run, sweep):
    for seed, loss in [(0, 1.0), (0, 2.0), (1, 3.5)]:
        write_run(loss, seed)
    result = report(sweep)
    assert (result["groups"][0]["n"], result["groups"][0]["mean"]) == (2, 2.5)
    assert result["warnings"][0].startswith("job00 and job01 have the same settings and come from seed 0")


@pytest.mark.parametrize(("losses", "advice"), [([1, 2, 3], "lower"), ([3, 2, 1], "higher"), ([2, 1, None], None)])
def test_a_best_value_at_the_edge_of_its_own_grid_is_flagged(write_run, sweep, losses, advice):
    for lr, loss in zip([0.01, 0.02, 0.04], losses, strict=True):
        write_run(loss, 0, {"lr": lr}, status="finished" if loss else "diverged", choices={"o": "muon"})
    write_run(9, 0, {"lr": 0.001}, choices={"o": "adamw"})
    warnings = report(sweep)["warnings"]
    assert [f"edge of the grid: try {advice}" in warning for warning in warnings] == [True] * bool(advice)


PRINTS = {"train": "a", "validation": "b", "tokenizer": "c"}
CROSS_ENTROPY = "lmexp.objectives.CrossEntropy"


@pytest.mark.parametrize(
    ("change", "words"),
    [({"steps": 8}, "tokens, from 400 to 800"), ({"fingerprints": PRINTS | {"train": "other"}}, "training data")],
)
def test_unequal_training_is_flagged(write_run, sweep, change, words):
    write_run(1, 0, fingerprints=PRINTS)
    write_run(2, 1, **{"fingerprints": PRINTS} | change)
    (warning,) = report(sweep)["warnings"]
    assert words in warning


@pytest.mark.parametrize(
    ("metric", "prints", "keys", "cause"),
    [
        ("val/loss", {"tokenizer": "other"}, {}, "their tokenizer"),
        ("val/loss", {"validation": "other"}, {}, "their validation data"),
        ("val/loss", {}, {"eval.loss.limit": 10}, "eval.loss.limit"),
        ("val/loss", {}, {"eval.loss.every": 10, "eval.piqa.limit": 10, "eval.loss.limit_alike": True}, None),
        ("val/bits_per_byte", {"validation": "other"}, {}, "their validation data"),
        ("val/bits_per_byte", {"validation": "other", "tokenizer": "other"}, {"data.path": "other"}, "data.path"),
        ("train/loss", {"train": "other"}, {}, "their training data"),
        ("train/loss", {}, {"objective._target_": CROSS_ENTROPY, "objective.z_loss": 1e-4}, "objective.z_loss"),
        ("val/loss", {}, {"objective.z_loss": 1e-4}, None),
        ("piqa/acc", {}, {"eval.piqa.limit": 10}, "eval.piqa.limit"),
        ("piqa/acc", {"validation": "other", "tokenizer": "other"}, {"eval.piqa.answers_file": "a"}, None),
    ],
)
def test_runs_that_were_measured_otherwise_are_not_ranked(write_run, sweep, metric, prints, keys, cause):
    write_run(1, 0, fingerprints=PRINTS)
    write_run(2, 1, keys, fingerprints=PRINTS | prints)
    with pytest.raises(UserError, match=f"differ in {cause}.*\n  job00\n  job01\n") if cause else nullcontext():
        report(sweep, metric=metric)


def test_tokenizers_are_ranked_by_bits_per_byte(write_run, sweep):
    write_run(1, 0, fingerprints=PRINTS)
    write_run(2, 0, fingerprints=dict.fromkeys(PRINTS, "other"))
    assert report(sweep)["metric"] == "val/bits_per_byte"


def test_preference_runs_are_not_ranked_by_the_loss_that_an_earlier_release_stored(write_run, sweep):
    RunFolder(write_run(1, derived={"run.metric": "val/loss"})).append_metrics({"step": 4, "val/preference_loss": 0.5})
    assert report(sweep)["metric"] == "val/preference_loss"


def test_a_run_reached_in_several_ways_is_read_once(grid):
    (grid / "loop").symlink_to(grid)
    groups = report(grid.parent, grid, grid / "job00")["groups"]
    assert [len(group["runs"]) for group in groups] == [3, 3, 3]


def test_bad_arguments_name_the_cause(grid, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="empty holds no run"):
        report(grid, tmp_path / "empty")
    with pytest.raises(UserError, match="absent is not a folder"):
        report(tmp_path / "absent")
    with pytest.raises(UserError, match=r"val/los\. .* val/loss"):
        report(grid, metric="val/los")


def verdicts(folder, **options):
    return [group["verdict"] for group in report(folder, **options)["groups"]]


def test_best_is_said_only_of_a_group_that_is_clear_of_all_others(grid, write_run):
    assert verdicts(grid) == ["ahead, but not clearly", "within noise", "worse"]
    for seed, loss in enumerate([1.10, 1.31, 1.20]):
        write_run(loss, seed, {"optimizer.lr": 0.03})
    assert verdicts(grid) == ["best", "worse", "worse", "worse"]
    write_run(None, 1, {"optimizer.lr": 1})
    assert verdicts(grid)[::4] == ["ahead of those with a value", "1 without a value"]
    write_run(9, 0, {"optimizer.lr": 1})
    assert verdicts(grid)[::4] == ["ahead, but not clearly", "too few seeds, 1 without a value"]


@pytest.mark.parametrize(
    ("survivors", "expected"),
    [
        ([1.0, 1.1], ["ahead, but not clearly", "better on shared seeds, 1 diverged"]),
        ([3.0], ["best", "too few seeds, 2 diverged"]),
        ([], ["best", "3 diverged"]),
    ],
)
def test_a_group_with_diverged_seeds_ranks_below_the_rest(write_run, sweep, survivors, expected):
    for seed, loss in enumerate([*survivors, None, None, None][:3]):
        write_run(loss, seed, {"a": "risky"}, status="finished" if loss else "diverged")
        write_run(2 + seed / 10, seed, {"a": "safe"})
    assert (settings(sweep)[0], verdicts(sweep)) == ({"a": "safe"}, expected)


@pytest.mark.parametrize(
    ("vocabulary", "last", "blew_up"),
    [
        (257, {"train/loss": 7.0, "val/loss": 7.0, "train/perplexity": 1097}, True),
        (257, {"train/loss": 853.0, "train/perplexity": None, "val/loss": 853.0}, True),
        (None, {"train/loss": 16.0, "val/loss": 16.0, "train/perplexity": 9e6}, True),
        (50257, {"train/loss": 11.0, "val/loss": 11.0, "train/perplexity": 6e4}, False),  # only untrained
        (257, {"train/loss": 0.1, "val/loss": 9.0, "train/perplexity": 1.1}, False),  # overfitted
        (257, {"train/loss": 25.0, "val/loss": 9.0}, False),  # IPO starts there
    ],
)
def test_a_run_that_ends_far_worse_than_guessing_has_diverged(write_run, sweep, vocabulary, last, blew_up):
    for seed in range(3):
        write_run(2 + seed / 100, seed, {"a": "safe"}, {"model.vocab_size": vocabulary})
        risky = write_run(3 + seed / 100, seed, {"a": "risky"}, {"model.vocab_size": vocabulary})
    RunFolder(risky).append_metrics({"step": 5, "tokens": 400} | last)
    assert verdicts(sweep)[1] == ("worse, 1 diverged" if blew_up else "within noise")
    assert any("worse than guessing" in each for each in report(sweep)["warnings"]) == blew_up


@pytest.mark.parametrize(("before", "status"), [(30.0, "finished"), (3.0, "diverged")])
def test_trained_weights_that_began_worse_still_have_not_diverged(write_run, sweep, before, status):
    run = RunFolder(write_run(None, steps=0))
    run.append_metrics({"step": 0, "val/loss": before})
    run.append_metrics({"step": 1, "val/loss": 20.0, "train/loss": 20.0, "train/perplexity": 5e8})
    assert report(sweep)["groups"][0]["runs"][0]["status"] == status


def test_a_mean_that_leaves_out_a_finished_run_says_so(write_run, sweep):
    for seed, loss in enumerate([2.0, 2.1, None]):
        write_run(loss, seed)
    assert "the mean leaves out 1 run without a finite val/loss" in report(sweep)["warnings"][0]


def test_where_every_group_has_diverged_none_is_best(write_run, sweep):
    for seed, status in enumerate(["finished", "finished", "diverged"]):
        for loss in (1, 2):
            write_run(loss, seed, {"a": loss}, status=status)
    assert verdicts(sweep) == ["ahead, but not clearly, 1 diverged", "worse, 1 diverged"]


DPO = {"objective.beta": 0.1, "objective.variant": "dpo"}


@pytest.fixture
def stage(write_run):
    """Writes a run that starts from `parent`, with a tokenizer that names it too."""

    def write(name, loss, seed=0, parent=None, key="init_from", **typed):
        start = {key: f"{parent}/checkpoints/step_4", "tokenizer.name": f"{parent}/tokenizer"} if parent else {}
        folder = write_run(loss, seed, typed, DPO | start, name=name, id=name)
        RunFolder(folder).append_metrics(RunFolder(folder).metrics()[-1] | {"val/preference_accuracy": loss})
        return folder

    return write


def test_seeds_pool_across_stages_and_pair_by_the_first(stage, sweep):
    for width, losses in {8: [3.0, 4.0, 6.0], 16: [2.5, 3.5, 5.5]}.items():
        for seed, loss in enumerate(losses):
            base = stage(f"base/{width}_{seed}", 9, seed, width=width)
            middle = stage(f"middle/{width}_{seed}", 9, parent=base)
            stage(f"last/{width}_{seed}", loss, parent=middle, **{"adapter.base_path": f"{base}/checkpoints/step_4"})
    wide, narrow = report(sweep / "last")["groups"]
    assert wide["settings"] == {"adapter.base_path": f"{sweep}/base/16_{{0,1,2}}/checkpoints/step_4"}
    assert (wide["n"], narrow["gap"]["paired_seeds"], narrow["gap"]["low"]) == (3, 3, 0.5)


def test_runs_from_one_parent_are_no_more_seeds_than_the_parents(stage, sweep):
    for seed, losses in enumerate([[1, 2], [3, 6]]):
        base = stage(f"base/{seed}", 9, seed)
        for own, loss in enumerate(losses):
            stage(f"tuned/{seed}{own}", loss, own, base)
    (group,) = report(sweep / "tuned")["groups"]
    assert (group["n"], group["std"]) == (2, np.std([1.5, 4.5], ddof=1))


def test_parents_that_differ_in_more_than_their_seed_stay_apart(stage, sweep):
    for seed in (0, 1):
        stage(f"tuned/{seed}", 1, seed, stage(f"base/seed={seed}", 9, seed, width=8 + seed))
    assert [group["n"] for group in report(sweep / "tuned")["groups"]] == [1, 1]


def test_preference_scores_compare_only_under_one_reference(stage, sweep):
    first, again, other = stage("a", 9, 0), stage("b", 9, 1), stage("c", 9, width=16)
    tuned = stage("dpo/a", 0.6, parent=first)
    stage("dpo/b", 0.7, parent=again)
    stage("dpo/fork", 0.8, parent=tuned, key="fork_from")
    assert [group["n"] for group in report(sweep / "dpo", metric="val/preference_accuracy")["groups"]] == [1, 2]
    stage("dpo/c", 0.9, parent=other)
    for metric in ("val/preference_accuracy", "train/loss"):
        with pytest.raises(UserError, match=r"differ in their reference.*\n  a, b, fork\n  c\n"):
            report(sweep / "dpo", metric=metric)
    assert len(report(sweep / "dpo", metric="val/loss")["groups"]) == 3


def test_a_fork_into_dpo_has_its_parent_as_the_reference(write_run, stage, sweep):
    base = write_run(9, name="base", id="base", derived={"objective._target_": "lmexp.objectives.CrossEntropy"})
    later = write_run(
        9, name="later", id="later", derived=RunFolder(base).config | {"fork_from": f"{base}/checkpoints/step_4"}
    )
    stage("dpo/a", 0.6, parent=base)
    stage("dpo/b", 0.7, parent=base, key="fork_from")
    assert len(report(sweep / "dpo", metric="val/preference_accuracy")["groups"]) == 2
    stage("dpo/c", 0.8, parent=later, key="fork_from")
    with pytest.raises(UserError, match=r"differ in their reference.*\n  a, b\n  c\n.*`metric`\.$"):
        report(sweep / "dpo", metric="val/preference_accuracy")


def test_equal_means_are_tied(write_run, sweep):
    for name, loss in {"a": 1, "b": 1, "c": 2}.items():
        write_run(loss, typed={"note": name})
    assert verdicts(sweep) == ["tied", "tied", "too few seeds"]


def test_a_reference_that_was_replaced_under_its_name_is_another(write_run, sweep):
    for checksum in "ab":
        write_run(1, derived=DPO | {"init_from": "/model"}, fingerprints={"weights in /model": checksum})
    with pytest.raises(UserError, match="differ in their reference"):
        report(sweep, metric="train/loss")
