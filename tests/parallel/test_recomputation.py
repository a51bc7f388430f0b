"""Selective recomputation gives the plain gradients, repeats no product, and holds less than the plain pass."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lmexp.models import MLP, materialise
from lmexp.parallel.blocks import tune_blocks
from tests.parallel.deepspeed.training import Experiment

TOKENS = torch.randint(37, (8, 16), generator=torch.Generator().manual_seed(0))


class InPlace(MLP):
    def forward(self, hidden):
        return self.down(self.gate(hidden).mul_(3).sin() * self.up(hidden))


def tuned(recomputation, compile=False, backend="aot_eager", **shape):
    spec = replace(Experiment(shape={"init_std": 0.2} | shape).spec(), compile=compile)
    spec.hardware.compile_backend = backend
    model = materialise(spec.model, spec.initial_weight)
    tune_blocks(model, spec, recomputation)
    return model


def loss_of(model):
    torch.manual_seed(0)
    return model(TOKENS, None, TOKENS.roll(1))


def gradients_of(model):
    return torch.autograd.grad(loss_of(model), list(model.parameters()))


@pytest.mark.parametrize("shape", [{}, {"bias": True}, {"mlp": InPlace}, {"dropout": 0.3, "attention_dropout": 0.3}])
def test_the_gradients_are_the_plain_ones(shape):
    torch.testing.assert_close(gradients_of(tuned("selective", **shape)), gradients_of(tuned(False, **shape)))


def test_no_product_is_repeated():
    def flops(recomputation):
        with FlopCounterMode(display=False) as counter:
            loss_of(tuned(recomputation)).backward()
        return counter.get_total_flops()

    assert flops(False) == flops("selective") < flops(True)


def failing_backend(graph, inputs):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    "backend", [None, *(pytest.param(each, marks=pytest.mark.full) for each in ("aot_eager", failing_backend))]
)
def test_it_holds_less_than_none_and_more_than_all(backend):
    @torch._dynamo.config.patch(suppress_errors=backend is failing_backend)
    def held_and_gradients(recomputation):
        torch.compiler.reset()
        compiles = backend == "aot_eager" or (backend is failing_backend and recomputation == "selective")
        gradients = gradients_of(model := tuned(recomputation, compiles, backend))
        with torch.profiler.profile(profile_memory=True) as profile:
            _loss = loss_of(model)
        events = profile.profiler.kineto_results.events()
        return sum(event.nbytes() for event in events if event.name() == "[memory]"), gradients

    (none, plain), (selective, gradients), (full, _) = map(held_and_gradients, (False, "selective", True))
    assert full < selective < 0.8 * none
    if backend is failing_backend:  # compiling also chooses the loss's kernel, which rounds otherwise
        with torch._dynamo.config.patch(suppress_errors=True):
            plain = gradients_of(tuned(False, True, backend))
    torch.testing.assert_close(gradients, plain)
