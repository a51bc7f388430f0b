"""What the compiler makes of each layout: whole graphs, which later steps reuse."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from lmexp.models import MoE
from lmexp.parallel import Mesh
from tests.harness import on_ranks
from tests.parallel.deepspeed.training import Experiment

pytestmark = pytest.mark.slow

LAYOUTS = {
    "ddp": (Mesh(), {}),
    "fsdp": (Mesh(zero_stage=3), {}),
    "pipeline": (Mesh(stages=2), {}),
    "sequence_parallel": (Mesh(tp=2, sequence_parallel=True), {}),
    "context_parallel": (Mesh(cp=2), {}),
    "experts": (Mesh(), {"mlp": partial(MoE, experts=4)}),
}


def breaks_and_graphs(layout, shape, tamper=None):
    """After the first step, and after two more with other documents."""
    experiment = Experiment(precision="bf16_mixed", shape={"layers": 4} | shape, compile=True)
    spec, counters, seen = experiment.spec(), torch._dynamo.utils.counters, []
    spec.hardware.compile_backend = "eager"
    if tamper:
        spec.model.block_modules()[0].mlp.register_forward_hook(tamper)
    strategy = layout.start(spec, layout.arrange(spec, 2), None)
    for step in (1, 2, 3):
        batch = experiment.batch(step, slice(strategy.share.first, None, strategy.share.stride))
        batch.targets.clamp_(min=0)  # a CPU leaves ignored targets out, and so changes the loss's shapes
        strategy.train_step(replace(batch, positions=batch.positions % (step + 3)), step, 1.0)
        seen.append((list(counters["graph_break"]), counters["stats"]["unique_graphs"]))
    return seen[0], seen[-1]


@pytest.mark.parametrize("name", LAYOUTS)
def test_blocks_share_one_unbroken_graph(name):
    for first, last in on_ranks(2, breaks_and_graphs, *LAYOUTS[name]):
        assert first == last, "a later step was compiled anew"
        assert last in (([], 1), ([], 2)), "one graph for all blocks, and one for the loss if the rank has the head"


def break_the_graph(mlp, inputs, hidden):
    torch._dynamo.graph_break()


def test_a_break_is_seen():
    breaks, _ = on_ranks(2, breaks_and_graphs, Mesh(), {}, break_the_graph)[0][-1]
    assert breaks
