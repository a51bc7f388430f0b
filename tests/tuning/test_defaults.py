"""What a run from trained weights takes where the command says nothing."""

import copy
import json
import shutil

import pytest

from lmexp import load
from lmexp.config import compose
from lmexp.errors import UserError
from lmexp.launch.inheriting import inherited_config
from lmexp.run import Run
from lmexp.store import RunFolder
from tests.harness import Command, read_metrics
from tests.tuning.support import pairs, saved_model, write_lines

WIDTH = 128


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    saved_model(folder / "wide", hidden_size=WIDTH, num_hidden_layers=1, rms_norm_eps=1e-3)
    records = pairs(200)
    write_lines(folder / "preference.jsonl", records)
    write_lines(folder / "chat.jsonl", [{"prompt": each["prompt"], "completion": each["chosen"]} for each in records])
    write_lines(folder / "prompts.jsonl", [{"prompt": each["prompt"], "answer": "4"} for each in records])
    return folder


def resolved(files, data, overrides):
    model = ["model=hf", f"model.name={files / 'wide'}", "hw=cpu", "objective.max_new_tokens=4"]
    return Run(
        compose([*model[: 3 + (data == "prompts")], f"data={data}", f"data.path={files / data}.jsonl", *overrides])
    )


@pytest.mark.parametrize(
    ("data", "overrides", "optimizer", "rate", "metric"),
    [
        ("chat", "", "AdamW", 0.00039, "val/loss"),
        ("chat", "adapter=lora", "AdamW", 2e-4, "val/loss"),
        ("chat", "optimizer.lr=3e-5", "AdamW", 3e-5, "val/loss"),
        ("chat", "optimizer=muon", "Muon", 0.00088, "val/loss"),
        ("chat", "optimizer.momentum=0.9", "Muon", 0.00088, "val/loss"),
        ("chat", "optimizer=sgd", "SGD", 0.039, "val/loss"),
        ("chat", "experiment=lora optimizer=adamw_8bit", "AdamW8bit", 2e-4, "val/loss"),
        ("chat", "model.pretrained=false", "Muon", 0.02, "val/loss"),
        ("preference", "objective=dpo", "AdamW", 1.6e-5, "val/preference_loss"),
        ("preference", "experiment=dpo", "AdamW", 5e-5, "val/preference_loss"),
        ("preference", "experiment=dpo adapter=none", "AdamW", 1.6e-5, "val/preference_loss"),
        ("prompts", "objective=grpo", "AdamW", 3.1e-5, "val/reward"),
        ("prompts", "objective=grpo adapter=lora run.metric=rewards/mean", "AdamW", 1e-4, "rewards/mean"),
    ],
)
def test_the_optimizer_and_the_metric_suit_the_weights_and_the_method(files, data, overrides, optimizer, rate, metric):
    config = resolved(files, data, overrides.split()).config
    assert (config["optimizer"]["_target_"], config["optimizer"]["lr"]) == (f"lmexp.optim.{optimizer}", rate)
    assert config["optimizer"]["weight_decay"] == 0 and config["run"]["metric"] == metric
    if optimizer == "Muon":
        assert config["optimizer"]["adamw"]["lr"] == (3e-3 if rate == 0.02 else 0.00039)


OWN_RULES = """
import torch
from lmexp.objectives import Objective

class Descent(torch.optim.SGD):
    pass

class NotSGD(torch.optim.AdamW):
    pass

class Declared(torch.optim.AdamW):
    update_rule = "sgd"

class Gentle(Objective):
    rate_times_width = 0.0064

class WithBeta(Objective):
    def __init__(self, beta: float = 0.1):
        pass
"""


@pytest.mark.parametrize(("name", "rate"), [("Descent", 0.039), ("NotSGD", 0.00039), ("Declared", 0.039)])
def test_an_optimizers_rate_goes_by_its_update_rule_and_not_its_name(files, tmp_path, name, rate):
    (tmp_path / "own_rules.py").write_text(OWN_RULES)
    config = copy.deepcopy(resolved(files, "chat", []).config)
    config["run"]["import_paths"] = [str(tmp_path)]
    config["optimizer"] = {"_target_": f"own_rules.{name}", "lr": "auto"}
    assert Run(config).config["optimizer"]["lr"] == rate


@pytest.mark.parametrize(("name", "reopens"), [("Gentle", True), ("WithBeta", False)])
def test_a_fork_takes_the_rate_of_any_objective_that_has_its_own(tmp_path, name, reopens):
    (tmp_path / "own_rules.py").write_text(OWN_RULES)
    frozen = compose(["hw=cpu"]) | {"fork_from": "parent/checkpoints/step_1"}
    overrides = [f"objective._target_=own_rules.{name}", *["objective.beta=0.2"] * (name == "WithBeta")]
    config = inherited_config(frozen, overrides, [str(tmp_path)], run_dir=None)
    assert config["optimizer"]["lr"] == ("auto" if reopens else 0.02)


def test_trained_weights_read_their_data_once(files):
    rows = ["data.pack=false", "data.val_fraction=0", "train.batch_size=8"]
    assert resolved(files, "chat", rows).steps == 25
    assert resolved(files, "chat", [*rows, "model.pretrained=false"]).steps == 400
    assert resolved(files, "chat", [*rows, "train.epochs=2"]).steps == 50


def test_a_preset_takes_its_checkpoints_epsilon(files):
    assert compose([f"init_from={files / 'wide'}"])["model"]["norm_eps"] == 1e-3
    assert compose([f"init_from={files / 'wide'}", "model.norm_eps=1e-6"])["model"]["norm_eps"] == 1e-6


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small, text):
    """A base, and an adapter on it that has none of the default settings and shorter rows."""
    lmexp = Command(tmp_path_factory.mktemp("runs"))
    lmexp(*small, "data.seq_len=32", "train.steps=2", "run.dir=base")
    adapter = ["adapter=lora", "adapter.rank=2", "adapter.alpha=3", "adapter.dropout=0.25", "adapter.match=[q,v]"]
    said = lmexp(*text, *adapter, "init_from=base", "hw=cpu", "precision=fp32", "run.sample_tokens=0", "run.dir=lora")
    return lmexp, said.output


def test_a_tuned_run_shows_its_rate_and_validates_before_step_one(runs):
    lmexp, said = runs
    assert "AdamW at a rate of 0.0002" in said and "Before step 1. val/loss" in said
    before, *_ = read_metrics(lmexp.folder / "lora")
    untuned = lmexp("eval", "base", "data.seq_len=16", "--json").json
    assert (before["step"], before["val/loss"]) == (0, pytest.approx(untuned["val/loss"], rel=1e-5))
    assert read_metrics(lmexp.folder / "base", "step") == [1, 2]


@pytest.mark.full
@pytest.mark.parametrize("source", ["run", "peft"])
def test_init_from_takes_the_model_and_the_adapter_that_it_reads(runs, text, tmp_path, source):
    lmexp, _ = runs
    start, stored = lmexp.folder / "lora", RunFolder(lmexp.folder / "lora").config
    if source == "peft":
        lmexp("export", "lora", start := tmp_path / "peft", "--adapter")
        lmexp("export", "base", tmp_path / "base")
        settings = json.loads((start / "adapter_config.json").read_text())
        named = settings | {"base_model_name_or_path": str(tmp_path / "base")}
        (start / "adapter_config.json").write_text(json.dumps(named))
    command = ["experiment=lora", *text, f"init_from={start}", "hw=cpu"]
    run = Run(compose(command))
    assert {key: run.config["adapter"][key] for key in ("rank", "alpha", "dropout", "match")} == {
        "rank": 2,
        "alpha": 3,
        "dropout": 0.25,
        "match": ["q", "v"],
    }
    assert run.blueprint.parameter_count == RunFolder(lmexp.folder / "lora").provenance["parameters"]["total"]
    assert source == "peft" or run.config["model"] == stored["model"]
    assert Run(compose([*command, "adapter.dropout=0"])).config["adapter"]["dropout"] == 0


def test_a_vocabulary_from_a_run_grows_for_a_chat_template(runs, files):
    lmexp, _ = runs
    chat = ["data=chat", f"data.path={files / 'chat.jsonl'}", "hw=cpu"]
    assert Run(compose([*chat, f"init_from={lmexp.folder / 'base'}"])).model.vocab_size == 257 + 2


def test_a_run_whose_rows_were_sized_to_its_chats_is_loaded_at_that_length(lmexp, small, files):
    model = [each for each in small if not each.startswith("data")]
    lmexp(*model, "data=chat", f"data.path={files / 'chat.jsonl'}", "train.steps=1", "run.dir=run")
    assert load(lmexp.folder / "run")[0].trained_length == 64


def test_init_from_runs_no_code_that_the_run_names(runs, tmp_path):
    folder = shutil.copytree(runs[0].folder / "base", tmp_path / "theirs")
    for file in folder.glob("config*.yaml"):
        file.write_text(file.read_text().replace("lmexp.models.Decoder", "theirs.Model"))
    with pytest.raises(UserError, match=r"built by theirs\.Model.*--config-dir"):
        compose([f"init_from={folder}"])


def test_a_tuned_model_its_base_and_its_export_have_one_window(runs, text, tmp_path):
    lmexp, _ = runs
    lmexp("export", "lora", tmp_path / "out")
    documents = next(each for each in text if each.startswith("data.path=")).removeprefix("data.path=")
    named = ["eval.own._target_=lmexp.evals.Perplexity", f"eval.own.path={documents}", "eval.own.window=auto"]
    option = ["eval=perplexity", f"eval.perplexity.path={documents}"]
    base, tuned = (lmexp("eval", model, *option, "--json").json for model in ("base", "lora"))
    exported = lmexp("eval", tmp_path / "out", *named, "--json").json
    assert base["perplexity/window"] == tuned["perplexity/window"] == 32
    assert exported == pytest.approx(tuned, rel=1e-5)


def test_a_fork_into_dpo_takes_its_rate_and_its_metric(runs, files, tmp_path):
    lmexp, _ = runs
    dpo = ["objective=dpo", "data=preference", f"data.path={files / 'preference.jsonl'}", "train.steps=3"]
    lmexp("fork", "base", *dpo, f"run.dir={tmp_path / 'dpo'}")
    config = RunFolder(tmp_path / "dpo").config
    assert (config["optimizer"]["_target_"], config["optimizer"]["lr"]) == ("lmexp.optim.AdamW", 3.1e-5)
    assert config["run"]["metric"] == "val/preference_loss"


def test_eval_gives_the_reward_that_a_grpo_run_logged(lmexp):
    reward = ["objective.reward._target_=lmexp.objectives.Pattern", "objective.reward.regex='[0-6]'"]
    lmexp("experiment=grpo_toy", *reward, "train.steps=12", "optimizer.lr=0.01", "hw=cpu", "run.dir=run")
    (logged,) = read_metrics(lmexp.folder / "run", "val/reward")
    assert lmexp("eval", "run", "--json").json == {"val/reward": logged} and logged > 0


@pytest.mark.full
@pytest.mark.parametrize("metric", [None, "val/preference_accuracy"])
def test_the_best_checkpoint_goes_by_the_runs_metric(lmexp, hub, files, metric):
    dpo = ["objective=dpo", "data=preference", f"data.path={files / 'preference.jsonl'}", "data.seq_len=128"]
    keep = ["train.steps=5", "train.batch_size=1", "checkpoint.every=1", "checkpoint.keep=1", "eval.loss.every=1"]
    lmexp(
        *hub, *dpo, *keep, "optimizer.lr=3", *[f"run.metric={metric}"] * bool(metric), "run.dir=run", "train.stop_at=3"
    )
    lmexp("resume", "run")
    records, name = read_metrics(lmexp.folder / "run")[1:], metric or "val/preference_loss"
    assert read_metrics(lmexp.folder / "run", "val/margin")[0] == 0
    best = (max if metric else min)(records, key=lambda each: each[name])
    assert best["step"] not in (5, min(records, key=lambda each: each["val/loss"])["step"])
    assert {each.name for each in (lmexp.folder / "run/checkpoints").iterdir()} == {f"step_{best['step']}", "step_5"}
    assert lmexp("eval", "run", "--step", "best", "--json").json[name] == pytest.approx(best[name], rel=1e-4)
    assert lmexp("export", "run", "out", "--step", "best", "--json").json["step"] == best["step"]
