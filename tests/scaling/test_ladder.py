import json
import math
import re
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from lmexp.scaling import read_results
from lmexp.scaling.entries import _digest, _is_edited, _statements
from tests.experiments import assert_identical, read_result, wait_until
from tests.harness import Command

SMALL = ["model.layers=1", "data.seq_len=16", "train.batch_size=8", "eval.loss.limit=8", "precision=fp32", "hw=cpu"]
COMMAND = ["ladder", *SMALL, "hw.threads=1", "optimizer=adamw", "optimizer.lr=0.016", "run.dir=ladder", "-cd", "mine"]
TWICE, BROKEN = "model.mlp._target_=ideas.Twice", "model.mlp._target_=broken.Broken"
IDEAS = """from lmexp.models import MLP


class Twice(MLP):
    def forward(self, hidden):
        return (super().forward(hidden) + super().forward(hidden)) / 2
"""
CRASHES_IN_TRAINING = """from lmexp.models import MLP


class Broken(MLP):
    def forward(self, hidden):
        assert len(hidden) < 8, "out of luck"
        return super().forward(hidden)
"""
OWN_MODEL = """import torch.nn.functional as F
from torch import nn
from lmexp.models import LanguageModel


class Bigram(LanguageModel):
    def __init__(self, vocab_size: int, width: int):
        super().__init__()
        self.vocab_size = vocab_size
        self.tokens, self.out = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)

    def block_modules(self):
        return [self.out]

    def forward(self, input_ids, positions=None, targets=None, per_row=False):
        logits = self.out(self.tokens(input_ids))
        if targets is None:
            return logits
        losses = F.cross_entropy(logits.float().mT, targets, reduction="none")
        return losses.sum(1) if per_row else losses.sum()
"""


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def results_in(folder):
    return {path.parent: path.stat().st_mtime_ns for path in folder.rglob("result.json")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The baseline, stopped once on its way; and then one more variant."""
    lmexp = Command(tmp_path_factory.mktemp("ladder"))
    (lmexp.folder / "mine").mkdir()
    (lmexp.folder / "mine" / "ideas.py").write_text(IDEAS)
    folder, started = lmexp.folder / "ladder", lmexp.start(*COMMAND, "--budget", "3.5e9")
    wait_until(lambda: (folder / "grid").exists() or not started.process.is_alive())
    started.process.terminate()
    started.wait(128 + signal.SIGTERM)
    assert "yet to train" in read_results(folder).withheld["baseline"]
    lmexp(*COMMAND)
    before = results_in(folder)
    return lmexp, before, lmexp(*COMMAND, "--variant", TWICE, "--json")


@pytest.fixture
def copied(trained, tmp_path):
    return Command(shutil.copytree(trained[0].folder, tmp_path / "copy"))


@pytest.mark.full
def test_a_ladder_tunes_at_the_judged_length_and_trains_what_it_planned(trained):
    lmexp, before, done = trained
    (model,) = done.json["plan"]["variants"][0]["models"]
    tries, runs = ([run for run in sorted(before) if run.parent.name == name] for name in ("tuning", "grid"))
    configs = [config_of(run) for run in runs]
    assert sorted((each["model"]["width"], each["seed"], each["train"]["steps"]) for each in configs) == [
        (model["width"], seed, steps) for seed in model["seeds"] for steps in model["steps"]
    ]
    assert {config_of(run)["train"]["steps"] for run in tries} == {model["steps"][-1]}
    assert not {config_of(run)["seed"] for run in tries} & set(model["seeds"])

    losses = {math.log2(config_of(run)["optimizer"]["lr"]): read_result(run)["metrics"]["val/loss"] for run in tries}
    best = min(losses, key=losses.get)
    low, middle, high = (
        next(math.log(y) for x, y in losses.items() if abs(x - best - step) < 0.01) for step in (-1, 0, 1)
    )
    (rate,) = {each["optimizer"]["lr"] for each in configs}
    assert math.log2(rate) == pytest.approx(best + (low - high) / (2 * (low + high - 2 * middle)), abs=0.07)

    # The longest run has forked twice, and is still the run that trains from the start.
    longest = next(run for run in runs if config_of(run)["train"]["steps"] == model["steps"][-1])
    provenance = json.loads((longest / "provenance.json").read_text())
    assert provenance["step"] == model["forks_at"][-1] > 0
    lmexp(*(each for each in provenance["overrides"] if not each.startswith("fork_from")), "run.dir=whole")
    assert_identical(longest, lmexp.folder / "whole")


@pytest.mark.full
def test_one_more_variant_trains_alone_and_pays_for_its_work(trained):
    lmexp, before, done = trained
    folder = lmexp.folder / "ladder"
    after = results_in(folder)
    assert before.items() < after.items()
    assert {config_of(run)["model"]["mlp"]["_target_"] for run in after.keys() - before.keys()} == {"ideas.Twice"}

    ours, theirs = (each["models"][0]["flops_per_token"] for each in done.json["plan"]["variants"])
    assert theirs - ours == 6 * 3 * 32 * 96  # the MLP's three matrices
    _, twice = done.json["fits"]
    assert twice["compute_multiplier"] == pytest.approx(ours / theirs, rel=0.01)
    assert twice["time_multiplier"] > 0 and twice["size_trend"] == "not measured" and twice["alpha"] is None
    assert done.json["fits"] == lmexp("scaling", folder, "--json").json["fits"]
    assert len(done.stderr.splitlines()) < 20 and "data:image/svg" in (folder / "report.html").read_text()

    # The record keeps an idea that the command no longer names, and repeating the command trains nothing.
    said = lmexp(*COMMAND).stdout
    assert results_in(folder) == after and f"\n{TWICE} is " in said

    # The budget that it names does buy a second size.
    flag = said.partition("repeat the command with ")[2].split()[:2]
    plan = lmexp("ladder", *SMALL, flag[0], flag[1].rstrip("."), "--dry-run", "--json").json["plan"]
    assert len(plan["variants"][0]["models"]) == 2


@pytest.mark.full
def test_nothing_is_mixed_with_runs_of_other_code_or_settings(copied):
    record = (copied.folder / "ladder" / "ladder.json").read_bytes()
    (copied.folder / "mine" / "ideas.py").write_text(IDEAS.replace("/ 2", "/ 3"))
    for arguments, message in [
        (["--variant", TWICE], "has changed since it trained in .* ideas.py.*a new name"),
        (["model.activation=relu"], "The baseline has changed.*model.activation"),
        (["optimizer.lr=0.001"], "The baseline has changed.*optimizer.lr"),
        (["model.base_width=null"], "The baseline has changed.*model.base_width"),
        (["--variant", "model.base_width=null"], "for the baseline too"),
        (["seed=4"], r"seeds \[0\]"),
        (["--variant", "eval.loss.limit=4"], "do not compare"),
        (["--variant", "model.kv_heads=1"], "would become 0.5"),
    ]:
        assert re.search(message, copied(*COMMAND, *arguments, status=2).output)
    assert (copied.folder / "ladder" / "ladder.json").read_bytes() == record


@pytest.mark.full
def test_an_idea_that_crashes_is_reported_and_costs_the_others_nothing(copied):
    (copied.folder / "mine" / "broken.py").write_text(CRASHES_IN_TRAINING)
    _, twice, broken = copied(*COMMAND, "--variant", BROKEN, "--json", status=1).json["fits"]
    assert (broken["verdict"], broken["compute_multiplier"]) == ("no verdict", None) and "out of luck" in broken[
        "reason"
    ]
    assert twice["compute_multiplier"] < 1


@pytest.mark.parametrize(
    ("change", "is_edited"),
    [
        (lambda text: "# A note.\n" + text.replace("MLP\n", "MLP, Attention\n") + "class B(Attention): pass", False),
        (lambda text: text.replace("/ 2", "/ 3"), True),
        (lambda text: text + "Twice.scale = 2", True),
        (lambda text: text + "class Twice(MLP): pass", True),
        (lambda text: text.replace("\n\n", "\nfrom mine import MLP\n", 1), True),
        (lambda text: text + "from mine import *", True),
    ],
)
def test_another_idea_in_the_same_file_is_no_edit(tmp_path, change, is_edited):
    (tmp_path / "before.py").write_text(IDEAS)
    (tmp_path / "after.py").write_text(change(IDEAS))
    before = [_digest(each) for each in _statements(tmp_path / "before.py")]
    assert _is_edited(tmp_path / "after.py", before) == is_edited


@pytest.mark.full
def test_a_whole_model_of_ones_own_against_another_tokenizer(lmexp):
    (lmexp.folder / "mine" / "model").mkdir(parents=True)
    (lmexp.folder / "mine" / "own.py").write_text(OWN_MODEL)
    (lmexp.folder / "mine" / "model" / "own.yaml").write_text("_target_: own.Bigram\nwidth: 64\n")
    (lmexp.folder / "text.txt").write_text(Path(json.decoder.__file__).read_text().replace("e", "é"))
    data = ["data=text", "data.path=text.txt", "data.seq_len=16", "train.batch_size=4", "tokenizer=bytes,chars"]
    own = ["-cd", "mine", "model=own", "optimizer=adamw", "optimizer.lr=0.064", "hw=cpu", "hw.threads=1"]
    report = lmexp("ladder", *own, *data, "--budget", "1.2e9", "--json").json
    assert report["metric"] == "val/bits_per_byte"
    (size,) = report["fits"][1]["by_size"]
    assert report["fits"][1]["compute_multiplier"] > 1.5 and 2 < size["loss"] < 8  # fewer tokens, of a smaller table


@pytest.mark.full
def test_variants_come_from_a_sweep_and_from_flags(lmexp):
    added = "model/mlp=moe model.mlp_width=192"
    overrides = ["optimizer=adamw,muon", "seed=3,4", "--variant", added, "--variant", "schedule=cosine"]
    plan = lmexp("ladder", *overrides, "--budget", "5e15", "--dry-run", "--json").json["plan"]
    baseline, muon, experts, cosine = (each["models"] for each in plan["variants"])
    assert [each["name"] for each in plan["variants"]] == [
        "optimizer=adamw",
        "optimizer=muon",
        added,
        "schedule=cosine",
    ]
    assert 0.95 * 5e15 < plan["flops"] <= 5e15
    assert [model["seeds"] for model in baseline] == [list(range(3, 11)), [3, 4, 5], [3, 4, 5]]
    assert {model["width"] / model["heads"] for model in baseline} == {32}
    first, *others = (model["tokens"][-1] / model["parameters"] for model in baseline)
    assert first >= 6 and others == pytest.approx([first] * 2, rel=0.01)
    assert muon == baseline
    assert experts[-1]["parameters"] > 2 * baseline[-1]["parameters"]
    assert all(baseline[0]["forks_at"][1:]) and not any(cosine[0]["forks_at"])
    assert not list(lmexp.folder.glob("runs/*"))


def test_a_plan_passes_over_a_size_that_a_variant_cannot_take(lmexp):
    (lmexp.folder / "picky.py").write_text(CRASHES_IN_TRAINING.replace("len(hidden) < 8", "hidden.shape[-1] % 3"))
    (lmexp.folder / "rigid.py").write_text(CRASHES_IN_TRAINING.replace("len(hidden) < 8", "hidden.shape[-1] == 128"))
    command = ["ladder", *SMALL, "-cd", ".", "--budget", "1e14", "--dry-run", "--json", "--variant"]
    baseline, _ = lmexp(*command, "model.mlp._target_=picky.Broken").json["plan"]["variants"]
    assert [each["width"] % 3 > 0 for each in baseline["models"]] == [True] * 3
    refusal = lmexp(*command, "model.mlp._target_=rigid.Broken", status=2).output
    assert re.search(r"rigid.Broken fails at the ladder's size model.width=\d+ model.heads=.*out of luck", refusal)


def test_a_plan_counts_the_flops_that_a_frozen_matrix_saves(lmexp):
    frozen = ["--variant", "train.freeze=[blocks.*.mlp.*]"]
    plan = lmexp("ladder", *SMALL, *frozen, "--budget", "1e10", "--dry-run", "--json").json["plan"]
    ours, theirs = (each["models"][0]["flops_per_token"] for each in plan["variants"])
    assert ours - theirs == 2 * 3 * 32 * 96  # the gradients of the MLP's three matrices


@pytest.mark.full
def test_a_ladder_reads_its_data_at_most_four_times(lmexp):
    (lmexp.folder / "text.txt").write_text(text := Path(json.decoder.__file__).read_text())
    plan = lmexp("ladder", *SMALL, "data=text", "data.path=text.txt", "--budget", "1e14", "--dry-run", "--json").json
    (model,) = plan["plan"]["variants"][0]["models"]
    assert 3 * len(text) < model["tokens"][-1] < 4 * len(text) and "more data" in plan["plan"]["second_size"]


@pytest.mark.full
def test_minutes_are_planned_from_timed_steps(lmexp):
    plan = lmexp("ladder", *SMALL, "--dry-run", "--json").json["plan"]
    assert 0 < plan["minutes"] <= 10 and not list(lmexp.folder.iterdir())


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.steps=100"], "leave out train.steps=100"),
        (["--budget", "1e9"], "Raise the budget"),
        (["--budget", "nan"], "number of FLOPs"),
        (["--minutes", "0"], "above 0"),
        (["eval.loss=null"], "val/loss"),
        (["model.post_norm=false,true", "--budget", "1e13"], "model.base_width=null"),
        (["--variant", "model.activation=swigloo"], "swigloo"),
        (["--variant", "seed=1"], "not its seed"),
        (["seed=range(0,9000)"], "at most 50 seeds"),
        (["eval.loss.limit=4,8", "--dry-run"], "do not compare"),
        ([*SMALL, "run.metric=val/los"], "val/loss"),
    ],
)
def test_a_ladder_is_refused_before_any_run(lmexp, arguments, message):
    assert message in lmexp("ladder", *arguments, "run.dir=ladder", status=2).output
    assert not (lmexp.folder / "ladder").exists()
