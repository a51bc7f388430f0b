"""What follows from model.layers, and from the keys that a user sets beside it."""

import pytest
import yaml

from lmexp.config import compose
from lmexp.config.composition import Composer
from lmexp.config.formulas import formulas_in
from lmexp.config.keys import flatten
from lmexp.run import Run
from lmexp.scaling.plan import Size
from lmexp.scaling.variant import Variant


def modern(*overrides):
    return flatten(compose(["experiment=modern", *overrides]))


def batch_of(config):
    return config["train.batch_size"] * config["data.seq_len"]


def test_twelve_layers_are_gpt2s_size_with_nanochats_batch_and_head_rate():
    config = modern("model.layers=12")
    assert [config[f"model.{key}"] for key in ("width", "heads")] == [768, 6]
    assert (batch_of(config), config["data.seq_len"], config["tokenizer.size"]) == (2**19, 2048, 2**15)
    assert config["train.tokens"] == pytest.approx(12 * (12 * 12 * 768**2 + 768 * 2**15), rel=0.05)
    assert config["optimizer.adamw.lr"] == pytest.approx(0.008, rel=1e-3)


def test_everything_grows_with_the_dial():
    small, middle, large = (modern(f"model.layers={layers}") for layers in (3, 12, 26))
    for key in ("model.width", "model.heads", "train.tokens"):
        assert small[key] < middle[key] < large[key]
    assert batch_of(small) < batch_of(middle) < batch_of(large)
    assert small["optimizer.weight_decay"] > middle["optimizer.weight_decay"] > large["optimizer.weight_decay"]


def test_the_rates_follow_what_was_set():
    dial, quartered = modern("model.layers=12"), modern("model.layers=12", "train.batch_size=64")
    for key in ("optimizer.lr", "optimizer.adamw.lr", "optimizer.weight_decay"):
        assert quartered[key] == pytest.approx(dial[key] / 2, rel=1e-3)
    wide = modern("model.layers=12", "model.width=3072", f"train.tokens={dial['train.tokens']}")
    assert wide["optimizer.adamw.lr"] == pytest.approx(dial["optimizer.adamw.lr"] / 2, rel=1e-3)
    by_steps, by_tokens = (
        modern("train.batch_size=16", length) for length in ("train.steps=400", "train.tokens=819200")
    )
    assert by_steps["train.tokens"] is None and by_steps["optimizer.lr"] == by_tokens["optimizer.lr"]
    assert modern("optimizer.lr=0.5")["optimizer.lr"] == 0.5
    assert modern("data.seq_len=auto")["optimizer.lr"] == modern()["optimizer.lr"]


def test_a_ladders_lengths_and_sizes_keep_the_batch_and_the_decay(small):
    overrides = ["experiment=modern", *(each for each in small if "batch_size" not in each), "tokenizer=bytes"]
    variant = Variant("", overrides, run := Run(compose(overrides)), formulas_in(Composer().with_hydra(overrides)))
    job = flatten(compose(variant.job(Size(3, 1.0, 1), Size(2, 1.0, 1), 1e9, 2, 0, 0)))
    assert job["model.width"] == 96
    for key in ("train.batch_size", "optimizer.weight_decay", "optimizer.adamw.lr", "model.rotary_base"):
        assert job[key] == pytest.approx(flatten(run.config)[key], rel=1e-3)  # a ladder writes rates to four figures


@pytest.mark.full
def test_the_frozen_config_holds_the_values(lmexp, small):
    lmexp("experiment=modern", *small, "tokenizer=bytes", "train.steps=1", "run.dir=run")
    frozen = (lmexp.folder / "run" / "config.yaml").read_text()
    assert "${" not in frozen and "let" not in yaml.safe_load(frozen)
    assert yaml.safe_load(frozen)["optimizer"]["lr"] == modern(*small, "train.steps=1")["optimizer.lr"]


def test_a_length_far_beyond_the_data_is_named(small):
    def notes(tokens):
        run = Run(
            compose(["experiment=modern", *small, "tokenizer=bytes", "train.steps=null", f"train.tokens={tokens}"])
        )
        return run.dataset.tokens_per_epoch, " ".join(run.notes())

    size, said = notes(100)
    assert not said and "5.0 times" in notes(5 * size)[1]


def test_another_tokenizer_or_optimizer_may_take_the_recipes_place(capsys):
    assert modern("tokenizer=auto", "optimizer=adamw")["tokenizer._target_"] == "auto"
    assert "kept the formula for optimizer.weight_decay" in " ".join(capsys.readouterr().err.split())
