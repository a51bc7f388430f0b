from dataclasses import replace

import pytest
import torch
from torch import nn

from lmexp.parallel import Mesh
from tests.harness import on_ranks
from tests.parallel.deepspeed.training import LENGTH, Experiment, assert_same, train, train_plainly

pytestmark = pytest.mark.full


def all_reduces_of_hidden_states(experiment):
    spec, layout = experiment.spec(), Mesh(tp=2)
    spec.hardware.compile_backend = "aot_eager"
    strategy = layout.start(spec, layout.arrange(spec, 2), None)
    strategy.train_step(experiment.batch(1), 1, 1.0)
    with torch.profiler.profile(record_shapes=True) as profile:
        strategy.train_step(experiment.batch(1), 2, 1.0)
    assert not torch._dynamo.utils.counters["graph_break"]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 2, "one graph for all blocks, and the loss's"
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "gloo:all_reduce"]
    return sum(shape[-1:] == [32] and len(shape) > 1 for shape in shapes), strategy.bytes_per_step


@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_makes_four_all_reduces_and_each_end_one(compiled):
    experiment = Experiment(micro_batch_size=8, shape={"layers": 2}, compile=compiled)
    hidden_bytes = 8 * LENGTH * 32 * 4  # of which each of two ranks sends half, twice
    assert on_ranks(2, all_reduces_of_hidden_states, experiment)[0] == (2 * 4 + 2, (2 * 4 + 2) * hidden_bytes)
    recomputed = replace(experiment, activation_checkpointing=True)
    repeated = 2 if compiled else 1  # without a graph, recomputation stops before the MLP's sum
    assert on_ranks(2, all_reduces_of_hidden_states, recomputed)[0][0] == 2 * (4 + repeated) + 2


class TwoInputs(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.gate, self.up, self.down = mlp.gate, mlp.up, mlp.down

    def forward(self, hidden):
        with torch.no_grad():
            gain = self.up(hidden).sigmoid()
        return self.down(self.gate(hidden.tanh()) * self.up(hidden) * gain)


class OwnBlocks(Experiment):
    def model(self):
        model = super().model()
        for block in model.block_modules():
            block.mlp = TwoInputs(block.mlp)
        return model


def test_column_layers_may_take_different_inputs(tmp_path):
    experiment = OwnBlocks(shape={"init_std": 0.2}, activation_checkpointing=True)
    trained = on_ranks(2, train, Mesh(tp=2), experiment, [1, 2], tmp_path)[0]
    assert_same(trained, train_plainly(experiment, [1, 2]), "tp")
