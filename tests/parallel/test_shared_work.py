"""Ranks divide the making of the initial weights, and keep step where their documents differ."""

from dataclasses import dataclass, replace

import pytest
import torch

from lmexp.parallel import Mesh
from lmexp.parallel.deepspeed import DeepSpeed
from tests.harness import on_ranks
from tests.parallel.deepspeed.training import Experiment, assert_same, train, train_plainly

pytestmark = pytest.mark.full


def start(layout):
    spec, made = Experiment().spec(), []
    noting = replace(spec, initial_weight=lambda name: made.append(name) or spec.initial_weight(name))
    strategy = layout.start(noting, layout.arrange(spec, 2), None)
    return made, {name: each.detach().full_tensor() for name, each in strategy.weights().items()}


def test_each_initial_weight_is_made_on_one_rank_and_is_the_plain_models():
    (first, weights), (second, _) = on_ranks(2, start, Mesh(zero_stage=3))
    spec = Experiment().spec()
    assert sorted(first + second) == sorted(spec.model.parameter_shapes()) and first and second
    assert all(each.equal(spec.initial_weight(name)) for name, each in weights.items())


@dataclass
class UnevenDocuments(Experiment):
    def batch(self, step, rows=slice(None), length=16):
        """In odd steps, one rank's rows are a long document and many of one token, which run apart."""
        positions = torch.arange(length).repeat(self.rows, 1)
        positions[::2, length // 2 :] *= 1 - step % 2
        return replace(super().batch(step, rows, length), positions=positions[rows])


def train_each(layouts, experiment, folder):
    return [train(layout, experiment, [1, 2, 3], folder / str(index)) for index, layout in enumerate(layouts)]


def test_ranks_that_shard_a_family_without_masks_run_it_as_often_as_each_other(tmp_path):
    sizes = {"model_type": "bloom", "vocab_size": 37, "hidden_size": 16, "n_layer": 2, "n_head": 2}
    experiment = UnevenDocuments(transformers_config=sizes)
    layouts = [Mesh(zero_stage=3), Mesh(zero_stage=2), DeepSpeed(3)]
    expected = train_plainly(experiment, [1, 2, 3])
    for layout, trained in zip(layouts, on_ranks(2, train_each, layouts, experiment, tmp_path)[0], strict=True):
        assert_same(trained, expected, str(layout), 1e-4)
