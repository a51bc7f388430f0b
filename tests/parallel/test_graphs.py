"""What the compiler makes of each layout: whole graphs, which later steps reuse."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional

from lmexp.contracts import IGNORED
from lmexp.models import MoE, materialise
from lmexp.models.kernels import loss
from lmexp.objectives import CrossEntropy, Objective
from lmexp.optim import Muon
from lmexp.parallel import Mesh
from tests.harness import on_ranks
from tests.parallel.deepspeed.training import VOCABULARY, Experiment

pytestmark = pytest.mark.full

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
        strategy.train_step(replace(batch, positions=batch.positions % (step + 3)), step, 1.0)
        seen.append((list(counters["graph_break"]), counters["stats"]["unique_graphs"]))
    return seen[0], seen[-1]


@pytest.mark.parametrize("name", LAYOUTS)
def test_blocks_share_one_unbroken_graph(name):
    for first, last in on_ranks(2, breaks_and_graphs, *LAYOUTS[name]):
        assert first == last, "a later step was compiled anew"
        assert last in (([], 1), ([], 2)), "one graph for all blocks, and one for the loss if the rank has the head"


class EveryWay(Objective):
    def losses(self, logits):
        by_token = logits.map(CrossEntropy(z_loss=0.2).token_losses)["loss"] - logits.log_probabilities()
        weights = torch.arange(by_token.size(1)).cos()
        return {"loss": (weights * by_token).sum() + logits.with_z_loss(0.1)["loss"]}


def update_of_the_split_head(experiment, compiles):
    loss.CHUNK_LOGITS_ON_CPU = 16 * VOCABULARY
    spec, layout = replace(experiment.spec(), objective=EveryWay()), Mesh(tp=2)
    strategy = layout.start(spec, layout.arrange(spec, 2), None)
    strategy.module.compile_backend = "aot_eager" if compiles else None
    weight = strategy.parameters["head.output.weight"]
    before, result = weight.full_tensor().detach().clone(), strategy.train_step(experiment.batch(1), 1, 1.0)
    counters = torch._dynamo.utils.counters
    assert not counters["graph_break"] and bool(counters["stats"]["unique_graphs"]) == compiles
    return result.loss_sum, result.grad_norm, before - weight.full_tensor().detach()


@pytest.mark.parametrize("compiles", [False, True])
def test_a_split_vocabulary_gives_plain_torchs_gradient_by_every_way(compiles):
    experiment = Experiment(partial(torch.optim.SGD, lr=1), clip_norm=None, micro_batch_size=8, shape={"layers": 1})
    spec, batch = experiment.spec(), experiment.batch(1)
    model, counts = materialise(spec.model, spec.initial_weight), batch.targets != IGNORED
    logits, weights = model(batch.input_ids, batch.positions), torch.arange(counts.size(1)).cos()
    nats, z = (
        functional.cross_entropy(logits.mT, batch.targets, reduction="none"),
        logits.logsumexp(2).square() * counts,
    )
    total = (weights * (2 * nats + 0.2 * z) + nats + 0.1 * z).sum()
    (total / counts.sum()).backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()
    for loss_sum, grad_norm, update in on_ranks(2, update_of_the_split_head, experiment, compiles):
        assert (loss_sum, grad_norm) == pytest.approx((total.item(), norm.item()), rel=1e-5)
        torch.testing.assert_close(update, model.head.output.weight.grad)


def norms_under_muon(layout, ranks):
    """With only the optimizer compiled, if there are several ranks."""
    experiment = Experiment(partial(Muon, weight_decay=0.1, neuron_beta=0.9), shape={"layers": 1})
    spec = replace(experiment.spec(), compile=ranks > 1)
    spec.hardware.compile_backend, spec.hardware.runs_triton = "aot_eager", lambda device_type: True
    strategy = layout.start(spec, layout.arrange(spec, ranks), None)
    for block in spec.model.block_modules():
        block._compiled_call = lambda forward, *inputs: forward(*inputs)
    strategy.module.compile_backend, share = None, slice(strategy.share.first, None, strategy.share.stride)
    norms = [strategy.train_step(experiment.batch(step, share), step, 1 / step).grad_norm for step in (1, 2, 3)]
    return norms, torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_compiled_muon_on_shards_is_plain_muon():
    ((expected, _),) = on_ranks(1, norms_under_muon, Mesh(), 1)
    for norms, graphs in on_ranks(2, norms_under_muon, Mesh(zero_stage=3), 2):
        assert norms == pytest.approx(expected, rel=1e-4)
        assert 3 <= graphs <= 6, "the directions, the update, and a stack of each shape"


def break_the_graph(mlp, inputs, hidden):
    torch._dynamo.graph_break()


def test_a_break_is_seen():
    breaks, _ = on_ranks(2, breaks_and_graphs, Mesh(), {}, break_the_graph)[0][-1]
    assert breaks
