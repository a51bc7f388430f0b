"""What a constructor sets is where a parameter starts."""

import copy
import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from lmexp.config import compose
from lmexp.models import MLP, Decoder, LanguageModel, materialise, meta_parameters, starting_weights
from lmexp.run import Run
from tests.harness import read_checkpoint

SHAPE = {"vocab_size": 37, "width": 16, "layers": 3, "heads": 2}


def started(build, seed=0):
    with meta_parameters():
        model = build()
    return materialise(model, starting_weights(model, seed, build=build))


class Deliberate(nn.Module):
    def __init__(self, layer_index=0):
        super().__init__()
        layers = "plain", "zero", "eye", "scaled", "assigned", "replaced", "added", "copied", "orthogonal", "wide"
        for name in layers:
            setattr(self, name, nn.Linear(16, 16))
        nn.init.zeros_(self.zero.weight)
        nn.init.eye_(self.eye.weight)
        nn.init.orthogonal_(self.orthogonal.weight)
        nn.init.normal_(self.wide.weight, std=3)
        self.assigned.weight.data = torch.full((16, 16), 0.25)
        self.replaced.weight = nn.Parameter(2 * torch.eye(16))
        self.added.weight.data += torch.eye(16)
        with torch.no_grad():
            self.scaled.weight *= 10
            self.scaled.bias[8:] = 1
            self.copied.weight.copy_(self.wide.weight.T)
        self.matrix, self.depth = nn.Parameter(torch.full((4, 4), 0.1)), nn.Parameter(torch.tensor(layer_index + 0.5))
        self.drawn = nn.Parameter(torch.randn(1))
        self.by_numpy = nn.Parameter(torch.tensor(np.random.rand(3)))
        self.unset, self.half_set = nn.Parameter(torch.empty(16, 16)), nn.Parameter(torch.empty(16, 16))
        self.half_set.data[8:] = 1
        self.norm, self.recurrent = nn.LayerNorm(16), nn.GRUCell(16, 16)
        self.twin = copy.deepcopy(self.plain)
        self.reset = nn.Linear(16, 16)
        self.reset.reset_parameters()
        self.truncated = nn.Linear(16, 16)
        nn.init.trunc_normal_(self.truncated.weight, mean=1, std=0.1)


def assert_deliberate(part, layer_index):
    for default in (
        part.plain.weight,
        part.scaled.weight / 10,
        part.added.weight - torch.eye(16),
        part.unset,
        part.half_set[:8],
    ):
        assert default.std().item() == pytest.approx(0.02, rel=0.25)
    assert not part.plain.bias.any() and not part.zero.weight.any() and part.eye.weight.equal(torch.eye(16))
    assert part.scaled.bias.tolist() == [0] * 8 + [1] * 8 and (part.half_set[8:] == 1).all()
    assert (part.assigned.weight == 0.25).all() and part.replaced.weight.equal(2 * torch.eye(16))
    assert part.wide.weight.std().item() == pytest.approx(3, rel=0.25) and part.copied.weight.equal(part.wide.weight.T)
    torch.testing.assert_close(part.orthogonal.weight @ part.orthogonal.weight.T, torch.eye(16))
    assert (part.matrix == 0.1).all() and part.depth == layer_index + 0.5 and (part.norm.weight == 1).all()
    assert part.truncated.weight.mean().item() == pytest.approx(1, abs=0.05)
    assert 0.2 < part.reset.weight.abs().max() <= 0.25
    assert all(0.1 < weight.abs().max() <= 0.25 for weight in part.recurrent.parameters())
    assert part.twin.weight.equal(part.plain.weight)


def test_a_part_starts_as_its_constructor_says():
    for index, block in enumerate(started(lambda: Decoder(**SHAPE, mlp=Deliberate)).block_modules()):
        assert_deliberate(block.mlp, index)


class Whole(LanguageModel):
    def __init__(self):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(37, 16), nn.ModuleList(map(Deliberate, range(3)))
        nn.init.constant_(self.tokens.weight, 0.5)

    def block_modules(self):
        return list(self.blocks)


class OptedIn(Whole):
    keeps_initial_values = True


@pytest.mark.parametrize("kind", [Whole, OptedIn])
def test_a_whole_model_starts_as_its_constructor_says(kind):
    model = started(kind)
    assert (model.tokens.weight == 0.5).all()
    for index, block in enumerate(model.blocks):
        assert_deliberate(block, index)


@pytest.mark.parametrize(
    "build", [lambda: Decoder(**SHAPE, mlp=Deliberate), Whole, OptedIn], ids=["part", "whole", "all"]
)
def test_draws_follow_the_seed_and_the_layer_and_nothing_else(build):
    with meta_parameters():
        model = build()
    first = dict(started(build).named_parameters())
    torch.manual_seed(1), np.random.seed(1)
    state, backwards = torch.get_rng_state(), starting_weights(model, 0, build=build)
    assert all(backwards(name).equal(first[name]) for name in reversed(first))
    assert torch.get_rng_state().equal(state)
    other = dict(started(build, seed=1).named_parameters())
    for leaf in ("drawn", "by_numpy", "wide.weight"):
        names = [name for name in first if name.endswith(leaf)]
        assert len({values[name].sum().item() for values in (first, other) for name in names}) == 2 * 3


class Masked(MLP):
    def __init__(self, config):
        super().__init__(config)
        nn.init.normal_(self.up.weight)
        mask = torch.rand(self.up.weight.shape) < 0.5
        self.up.weight.data *= mask
        self.register_buffer("mask", mask)


def test_a_random_buffer_is_the_same_in_every_build_and_in_the_weights_made_from_it():
    first, second = (
        [block.mlp for block in started(lambda: Decoder(**SHAPE, mlp=Masked), seed).block_modules()] for seed in (0, 1)
    )
    assert first[0].mask.equal(second[0].mask) and not first[0].mask.equal(first[1].mask)
    assert all(mlp.mask.equal(mlp.up.weight != 0) for mlp in first + second)
    assert not first[0].up.weight.equal(second[0].up.weight)


def test_quantizing_changes_no_starting_value(small):
    plain, quantized = (
        Run(compose([*small, *each])) for each in ([], ["quantize=int8_weights", "optimizer=adamw_8bit"])
    )
    ours, theirs = (each.blueprint.initial_weights() for each in (quantized, plain))
    assert all(ours(name).equal(theirs(name)) for name in plain.model.parameter_shapes())


def test_only_one_block_has_memory_at_a_time():
    real, most = weakref.WeakSet(), []

    class Counted(MLP):
        def __init__(self, config):
            super().__init__(config)
            gc.collect()
            if not self.up.weight.is_meta:
                real.add(self.up.weight.untyped_storage())
            most.append(len(real))

    with meta_parameters():
        model = Decoder(**SHAPE, mlp=Counted)
    weight = starting_weights(model, 0)
    for name in model.parameter_shapes():
        weight(name)
    assert max(most) == 1


class Subclass(Decoder):
    def __init__(self, **options):
        super().__init__(**options)
        for block in self.block_modules():
            nn.init.zeros_(block.mlp.down.weight)
            nn.init.normal_(block.mlp.up.weight, std=1)
            block.gain = nn.Parameter(torch.full((16,), 0.1))


class WithRule(Subclass):
    def initial_weight(self, name, generator):
        return super().initial_weight(name, generator) + ("down" in name)


class OptedOut(Subclass):
    keeps_initial_values = False


@pytest.mark.parametrize("parts", [{}, {"mlp": MLP}])
def test_a_subclass_of_the_decoder_keeps_what_it_sets_and_draws_the_rest_as_the_decoder(parts):
    plain, own = (started(partial(kind, **SHAPE, **parts)) for kind in (Decoder, Subclass))
    for block in own.block_modules():
        assert not block.mlp.down.weight.any() and (block.gain == 0.1).all()
        assert block.mlp.up.weight.std().item() == pytest.approx(1, rel=0.1)
    others = [name for name in plain.parameter_shapes() if not name.endswith(("up.weight", "down.weight"))]
    assert all(own.get_parameter(name).equal(plain.get_parameter(name)) for name in others)


def test_a_rule_of_its_own_has_the_last_word_only_where_it_says_something():
    mlp = started(partial(WithRule, **SHAPE)).blocks["0"].mlp
    assert (mlp.down.weight.mean().item(), mlp.up.weight.std().item()) == pytest.approx((1, 1), rel=0.1)


def test_a_model_may_leave_every_value_to_the_rule():
    plain, own = (started(partial(kind, **SHAPE)) for kind in (Decoder, OptedOut))
    assert all(own.get_parameter(name).equal(weight) for name, weight in plain.named_parameters())


@pytest.mark.full
def test_a_run_starts_from_them_under_any_layout(lmexp, small):
    command = [*small, f"model._target_={__name__}.Subclass", "model.width=16", "optimizer=sgd", "optimizer.lr=0"]
    assert "warning" not in lmexp(*command, "train.steps=1", "parallel=fsdp", "run.dir=run").stderr
    weights = read_checkpoint(lmexp.folder / "run")
    assert not weights["blocks.2.mlp.down.weight"].any()
    assert weights["blocks.2.mlp.up.weight"].std().item() == pytest.approx(1, rel=0.1)
