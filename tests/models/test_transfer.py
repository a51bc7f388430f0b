"""Rates that transfer: the factors of the manual's table, and the coordinate check."""

import json
from functools import partial

import pytest
import torch
from torch import nn

from lmexp import load
from lmexp.errors import UserError
from lmexp.models import MLP, Decoder, MoE, materialise, meta_parameters, starting_weights
from lmexp.optim import AdamW, Muon, build_optimizer
from tests.experiments import assert_close

BASE = {"base_width": 16, "base_layers": 2}  # so m = 4 and k = 3
# The start, the rate under AdamW, and that under Muon where it takes the weight.
FACTORS = {
    "embedding.tokens.weight": (1, 1, None),
    "head.output.weight": (1, 1, None),
    "head.norm.weight": (3 / 4, 3 / 4, None),
    "blocks.1.mlp_norm.weight": (1, 1, None),
    "blocks.1.attention.q.weight": (1 / 2, 1 / 4, 1),
    "blocks.1.attention.out.weight": (3**0.5 / 6, 1 / 12, 1 / 3),  # the plain model divides by sqrt(3) more already
}


def own_mlp(config):
    return nn.Sequential(nn.Linear(config.width, config.width), nn.GELU(), nn.Linear(config.width, config.width))


def own_norm(width):
    return nn.LayerNorm(width, elementwise_affine=False)


class Loud(MLP):
    def forward(self, hidden):
        return super().forward(hidden) * (hidden.size(-1) / 64) ** 2


def built(**options):
    with meta_parameters():
        model = Decoder(vocab_size=32, width=64, layers=6, heads=4, **options)
    return materialise(model, starting_weights(model, 0))


def groups_by_name(model, factory):
    groups = {weight: group for group in build_optimizer(model, factory).param_groups for weight in group["params"]}
    return {name: groups[weight] for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({}, {"blocks.1.mlp.up.weight": (1 / 2, 1 / 4, 1), "blocks.1.mlp.down.weight": (3**0.5 / 6, 1 / 12, 1 / 3)}),
        (
            {"mlp": partial(MoE, experts=64)},
            {
                "blocks.1.mlp.router.weight": (1 / 2, 1 / 4, None),
                "blocks.1.mlp.experts.gate.weight": (1 / 2, 1 / 4, 1),
                "blocks.1.mlp.experts.down.weight": (3**0.5 / 6, 1 / 12, 1 / 3),
            },
        ),
        (
            {"mlp": own_mlp},
            {"blocks.1.mlp.0.weight": (1 / 2, 1 / 4, 1), "blocks.1.mlp.2.weight": (1 / 6, 1 / 12, 1 / 3)},
        ),
        ({"norm": own_norm}, {"head.output.weight": (3 / 4, 3 / 4, None)}),
    ],
    ids=["dense", "experts", "own_mlp", "own_norm"],
)
def test_factors_on_starting_values_and_rates(options, factors):
    plain, model = built(**options), built(**options, **BASE, base_final_gain=3)
    adamw = groups_by_name(model, partial(AdamW, lr=0.01, weight_decay=0.1))
    muon = groups_by_name(model, partial(Muon, lr=0.02, adamw={"lr": 0.01}))
    wanted = {name: each for name, each in FACTORS.items() if "norm" not in options or "norm" not in name} | factors
    for name, (start, rate, muon_rate) in wanted.items():
        torch.testing.assert_close(model.get_parameter(name), start * plain.get_parameter(name), msg=name)
        assert adamw[name]["lr"] == pytest.approx(0.01 * rate), name
        assert adamw[name]["lr"] * adamw[name]["weight_decay"] == pytest.approx(0 if "norm" in name else 1e-3), name
        assert muon[name]["lr"] == pytest.approx(0.02 * muon_rate if muon_rate else 0.01 * rate), name


def test_a_gain_that_is_stored_less_one():
    assert built(zero_centered_gains=True, base_width=8).head.norm.weight.unique().tolist() == [4 / 8 - 1]


@pytest.mark.parametrize(
    "options", [{"post_norm": True}, {"branch_norms": "after"}, {"scale_embeddings": True}], ids=str
)
def test_models_that_the_rule_does_not_hold_for(options):
    with pytest.raises(UserError, match=f"does not hold for model.{next(iter(options))}"):
        built(**BASE, **options)


@pytest.mark.full
@pytest.mark.parametrize("overrides", ["optimizer=adamw model.tie_embeddings=true", "optimizer=muon model/mlp=moe"])
def test_the_coordinate_check(lmexp, overrides):
    rule = ["model.base_width=64", "model.base_layers=2"]
    report = lmexp("verify", "--only", "transfer", *rule, *overrides.split(), "--json").json["cases"]["transfer"]
    assert list(report["changes"]["plain"]) == ["64 x 2", "512 x 2", "64 x 16"]
    assert report["spread"] < 2.5 and report["plain_spread"] > 4


@pytest.mark.full
@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ([], "Set model.base_width"),
        (["model.base_width=64", "model.layers=2", f"model.mlp._target_={__name__}.Loud"], "does not follow the rule"),
    ],
)
def test_the_coordinate_check_fails(lmexp, overrides, advice):
    assert advice in lmexp("verify", "--only", "transfer", *overrides, status=1).output


@pytest.mark.full
def test_layouts_agree_and_the_export_is_plain(lmexp, small):
    from transformers import AutoModelForCausalLM

    experiment = [
        *small,
        "model.base_width=16",
        "model.base_layers=1",
        "optimizer=adamw",
        "optimizer.eps=1e-3",
        "train.steps=3",
    ]
    lmexp(*experiment, "run.dir=single")
    for name, layout in {"sharded": "parallel=fsdp parallel.stages=2", "zero": "parallel=deepspeed"}.items():
        lmexp(*experiment, *layout.split(), f"run.dir={name}")
        assert_close(lmexp.folder / name, lmexp.folder / "single", 1e-5)
    lmexp("export", "single", "plain")
    assert json.loads((lmexp.folder / "plain" / "config.json").read_text())["model_type"] == "llama"
    ids = torch.arange(12)[None]
    theirs = AutoModelForCausalLM.from_pretrained(lmexp.folder / "plain")(ids).logits
    torch.testing.assert_close(load(lmexp.folder / "single")[0](ids), theirs)
