"""A recipe takes another option for any group, and says what that does to the keys that it sets."""

import sys

import pytest
import yaml

from lmexp.config import compose
from lmexp.config.formulas import is_formula
from lmexp.config.keys import BUILT_IN, flatten
from lmexp.config.schema import check_group
from lmexp.errors import UserError


def options_of(group):
    return sorted(file.stem for file in (BUILT_IN / group).glob("*.yaml"))


def written_in(group, option):
    """An option's or a recipe's keys, read without Hydra."""
    node = yaml.safe_load((BUILT_IN / group / f"{option}.yaml").read_text())
    bases = [name for name in node.pop("defaults", []) if isinstance(name, str) and name != "_self_"]
    return {key: value for base in bases for key, value in written_in(group, base).items()} | node


def has_rule_of(recipe, option):
    written_for = "muon" if "/optimizer: muon" in (BUILT_IN / "experiment" / f"{recipe}.yaml").read_text() else "adam"
    return ("sgd" if recipe == "granite_sft" else written_for) in option


@pytest.mark.full
@pytest.mark.parametrize("recipe", options_of("experiment"))
def test_every_recipe_takes_every_data_optimizer_and_schedule(recipe, capsys):
    """The groups do not affect each other, so one config tries an option of each."""
    groups = {group: options_of(group) for group in ("data", "optimizer", "schedule")}
    for index in range(max(map(len, groups.values()))):
        chosen = {group: options[index % len(options)] for group, options in groups.items()}
        path = ["data.path=given"] * (written_in("data", chosen["data"]).get("path") == "???")
        config = compose([f"experiment={recipe}", "init_from=given", *map("=".join, chosen.items()), *path])
        said = capsys.readouterr().err
        for group, option in chosen.items():
            check_group(group, config[group])
            own = written_in(group, option)
            assert config[group].keys() == own.keys() and config[group]["_target_"] == own["_target_"]
            for key, value in written_in("experiment", recipe).get(group, {}).items():
                swaps_rule = group == "optimizer" and key in ("lr", "momentum") and not has_rule_of(recipe, option)
                if key not in own or swaps_rule:
                    unset = "auto" if key == "lr" else own.get(key)
                    assert {said.count(each) for each in flatten({key: value}, f"{group}.")} == {1}
                    assert config[group].get(key, unset) == unset
                elif is_formula(value):
                    assert isinstance(config[group][key], int | float)
                elif not isinstance(value, dict):
                    assert config[group][key] == value


def test_one_line_says_what_was_dropped_and_kept(capsys):
    config = compose(["experiment=diloco_pipeline", "optimizer=adamw_8bit"])
    assert config["optimizer"] == compose(["optimizer=adamw_8bit", "optimizer.lr=3e-4"])["optimizer"]
    assert capsys.readouterr().err == (
        "warning: experiment=diloco_pipeline was not written for optimizer=adamw_8bit: "
        "kept optimizer.lr=0.0003 (in place of 0.001).\n"
    )


@pytest.mark.parametrize(("recipe", "option"), [("muon_gpt", "adamw"), ("diloco_pipeline", "muon")])
def test_a_rate_does_not_pass_to_another_update_rule(capsys, recipe, option):
    swapped = compose([f"experiment={recipe}", f"optimizer={option}"])
    assert swapped["optimizer"] == compose([f"optimizer={option}"])["optimizer"]
    assert "dropped optimizer.lr" in capsys.readouterr().err


@pytest.mark.parametrize(
    "overrides",
    [
        "experiment=muon_gpt optimizer=muon data=fineweb model=tiny parallel=single hydra/launcher=basic",
        "experiment=quantized_llama data=stdlib ~data.streaming data.seq_len=64",
        "experiment=quantized_llama schedule=cosine eval=[hellaswag,piqa]",
    ],
)
def test_nothing_is_said_when_no_key_of_the_recipe_is_at_stake(capsys, overrides):
    compose(overrides.split())
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("key", ["data.streaming", "+data.streaming", "++data.streaming", "optimizer.adamw.lr"])
def test_a_key_that_the_user_types_stays_an_error(key):
    with pytest.raises(UserError, match=r"data\.streaming|optimizer\.adamw"):
        config = compose(["experiment=muon_gpt", "data=stdlib", "optimizer=sgd", f"{key}=1"])
        check_group("data", config["data"])
        check_group("optimizer", config["optimizer"])


def test_list_groups_and_other_layouts():
    config = compose(["experiment=diloco_pipeline", "sync=diloco", "parallel=deepspeed"])
    assert config["sync"].keys() == {"replicas", "diloco"} and config["sync"]["replicas"] == 2
    assert config["parallel"] == compose(["parallel=deepspeed"])["parallel"]
    assert compose(["experiment=quantized_llama", "eval=none"])["eval"] == {"loss": None}
    evals = compose(["experiment=quantized_llama", "eval=piqa"])["eval"]
    assert evals.keys() == {"loss", "piqa"} and evals["loss"]["every"] == 1000


@pytest.mark.parametrize("layout", ["single", "ddp", "fsdp", "tp"])
def test_a_layout_without_stages_does_not_get_the_recipes(layout, capsys):
    assert compose(["experiment=diloco_pipeline", f"parallel={layout}"])["parallel"]["stages"] == 1
    assert "dropped parallel.stages" in capsys.readouterr().err


@pytest.fixture
def own(tmp_path, monkeypatch):
    files = {
        "experiment/mine.yaml": """# @package _global_
defaults:
  - /data@data.sources.web: text
  - override /data: mix
  - override /quantize: bitnet
data: {sources: {web: {path: web.txt}}}
precision: bf16
quantize: {head: true}
optimizer: {_target_: torch.optim.RMSprop, lr: 0.5, alpha: 0.9}
eval: {extra: {_target_: lmexp.evals.Loss, every: 7}}
""",
        "experiment/book.yaml": """# @package _global_
defaults: [/size: small, override /data: text]
data: {path: book.txt, colunm: a}
""",
        "size/small.yaml": "# @package _global_\nmodel: {width: 32}",
        "size/large.yaml": "# @package _global_\nmodel: {width: 64}",
        "optimizer/bare.yaml": "_target_: bare_optimizer.make",
        "bare_optimizer.py": "def make(params, lr=1.0, alpha=0.5): ...",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda overrides: compose(overrides.split(), [tmp_path])


def test_a_recipe_never_puts_its_own_choice_back(own):
    options = "data=stdlib precision=fp32 quantize=none optimizer=sgd eval=piqa"
    config, plain = own(f"experiment=mine {options}"), own(options)
    assert config["eval"].pop("extra")["every"] == 7
    assert config == plain


def test_a_recipes_path_serves_only_an_option_without_data_of_its_own(own, capsys):
    assert own("experiment=book data=tinystories")["data"]["path"] == "roneneldan/TinyStories"
    assert "dropped data.path" in capsys.readouterr().err
    assert own("experiment=book data=chat")["data"]["path"] == "book.txt"
    assert "kept data.path=book.txt." in capsys.readouterr().err


def test_a_recipes_typo_stays_an_error_under_its_own_option(own):
    with pytest.raises(UserError, match=r"Did you mean data\.column"):
        check_group("data", own("experiment=book data=text")["data"])


def test_a_group_that_only_the_recipe_has_can_be_chosen_beside_a_swap(own):
    assert own("experiment=book size=large data=stdlib")["model"]["width"] == 64


def test_a_key_that_only_the_signature_has_is_kept(own):
    assert own("experiment=mine optimizer=bare")["optimizer"] == {"_target_": "bare_optimizer.make", "alpha": 0.9}


@pytest.mark.full
def test_a_sweep_says_it_once_and_its_jobs_train(lmexp, small):
    (lmexp.folder / "mine" / "experiment").mkdir(parents=True)
    (lmexp.folder / "mine" / "experiment" / "mine.yaml").write_text("# @package _global_\noptimizer: {iterations: 3}")
    grid = ["experiment=mine", "optimizer=muon,sgd", "seed=0,1", "train.steps=1", "run.dir=sweep"]
    assert lmexp("-m", "--config-dir", "mine", *small, *grid).output.count("dropped optimizer.iterations") == 1
    for name, iterations in (("muon", 3), ("sgd", None)):
        config = yaml.safe_load((lmexp.folder / "sweep" / f"optimizer={name},seed=1" / "config.yaml").read_text())
        assert config["optimizer"].get("iterations") == iterations
