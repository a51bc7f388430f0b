"""FP8, emulated on the CPU: against its formula, against torchao's own conversion, and under the layouts."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch

from lmexp.config import compose
from lmexp.models import MoE
from lmexp.quantize import Fp8
from lmexp.store.migration import migrate
from tests.experiments import SGD
from tests.harness import read_metrics
from tests.models.helpers import decoder, token_ids

pytestmark = pytest.mark.full


def rounded_rows(matrix):
    scale = (448 / matrix.abs().amax(dim=1, keepdim=True).clamp(min=1e-12)).log2().floor().exp2()
    return (matrix * scale).to(torch.float8_e4m3fn).float() / scale


def product(left, right):
    return rounded_rows(left) @ rounded_rows(right.T).T


@pytest.mark.parametrize("tokens", [0, 21])
def test_the_three_products_follow_the_formula(tokens):
    model = decoder(mlp_width=48)
    Fp8().apply(model)
    layer, (inputs, upstream) = model.get_submodule("blocks.0.mlp.up"), (torch.randn(tokens, n) for n in (32, 48))
    outputs, weight = layer.mode.project(inputs.requires_grad_(), layer.weight, True), layer.weight.detach()
    outputs.backward(upstream)
    torch.testing.assert_close(outputs, product(inputs, weight.T))
    torch.testing.assert_close(inputs.grad, product(upstream, weight))
    torch.testing.assert_close(layer.weight.grad, product(upstream.T, inputs) if tokens else 0 * weight)


def gradients_of(model):
    model(token_ids(), None, token_ids()).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("recipe", ["rowwise", "rowwise_with_gw_hp"])
def test_a_model_gets_the_gradients_of_torchaos_conversion(recipe):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    ours, theirs, plain = (decoder(mlp_width=48) for _ in range(3))
    Fp8(recipe=recipe).apply(ours)
    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    convert_to_float8_training(theirs.blocks, config=config)
    ours, theirs, plain = map(gradients_of, (ours, theirs, plain))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    name = "blocks.0.mlp.up.weight"
    assert 0.01 < ours[name].dist(plain[name]) / plain[name].norm() < 0.5


def test_experts_are_in_fp8_if_asked_and_routers_are_not():
    plain = decoder(mlp_width=48, mlp=partial(MoE, experts=3))
    Fp8(experts=True).apply(model := copy.deepcopy(plain))
    ours, theirs, tokens = *(each.get_submodule("blocks.0.mlp") for each in (model, plain)), torch.randn(7, 32)
    first, _, last = theirs.experts.up.weight.detach().chunk(3)
    expected = torch.cat([product(tokens[:3], first.T), product(tokens[3:], last.T)])
    torch.testing.assert_close(ours.experts.up(tokens, torch.tensor([3, 3, 7], dtype=torch.int32)), expected)
    assert ours.router(tokens, 2)[0].equal(theirs.router(tokens, 2)[0])


def test_by_default_experts_stay_in_float_but_not_in_an_older_run():
    plain, hidden = decoder(mlp_width=48, mlp=partial(MoE, experts=3)), torch.randn(1, 7, 32)
    chosen = torch.randint(3, (1, 7, 2))
    Fp8().apply(model := copy.deepcopy(plain))
    ours, theirs = (each.get_submodule("blocks.0") for each in (model, plain))
    assert ours.mlp.experts.outputs_of(hidden, chosen).equal(theirs.mlp.experts.outputs_of(hidden, chosen))
    assert not ours.attention.q(hidden).equal(theirs.attention.q(hidden))
    assert compose(["quantize=fp8"])["quantize"]["experts"] is False
    assert migrate({"_target_": "lmexp.quantize.Fp8"})["experts"] is True


@pytest.mark.parametrize("layout", ["parallel=fsdp parallel.ep=2", "parallel=cp parallel.stages=3"])
def test_a_layout_changes_the_loss_far_less_than_fp8_does(lmexp, small, layout):
    experiment = [*small, *SGD, "model/mlp=moe", "model.mlp.experts=4", "train.steps=2", "schedule.warmup_steps=0"]
    lmexp(*experiment, "run.dir=float")
    experiment += ["quantize=fp8", "quantize.experts=true"]
    lmexp(*experiment, "run.dir=single")
    lmexp(*experiment, *layout.split(), "train.micro_batch_size=2", "run.dir=split")
    plain, single, split = (
        torch.tensor(
            read_metrics(lmexp.folder / run, "train/loss") + read_metrics(lmexp.folder / run, "train/grad_norm")
        )
        for run in ("float", "single", "split")
    )
    assert split.dist(single) < 0.1 * plain.dist(single)
    assert "plain transformers loads" in lmexp("export", "split", "out").output
