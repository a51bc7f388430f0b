"""What generating asks of a device: its memory, casts and gathers of the weights, and waits of the host."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lmexp.adapters import Lora, layers
from lmexp.commands.plan import run_without_downloads
from lmexp.config import compose
from lmexp.contracts import Sampling
from lmexp.models import Context, MoE
from lmexp.models.batching import Budget, rows_at_once
from lmexp.parallel import Mesh
from lmexp.parallel.inference import Inference
from tests.models.helpers import Numbers, decoder
from tests.parallel.deepspeed.training import Experiment
from tests.parallel.meta_device import Meta, Watch, apart, fake_job

PROMPTS, TOKENS = [[5, 6, 7], [8, 9], [3]], 5


def generate(strategy):
    return strategy.generate(Numbers(37), PROMPTS, [0, 1, 2], Sampling(TOKENS, temperature=0))


def watched(layout, ranks, holds_whole):
    """A rollout, and the training step after it."""
    experiment = Experiment(rows=ranks, micro_batch_size=1, shape={"vocab_size": 40})
    spec = replace(experiment.spec(), hardware=Meta(), generation=Budget(1e9, 1, 1, holds_whole))
    with fake_job(0, ranks, sharded=ranks > 1):
        with Watch():  # which has the collectives that torch 2.10 lacks on the meta device
            strategy = layout.start(spec, layout.arrange(spec, ranks), None)
        with Watch() as rollout:
            generate(strategy)
        with Watch() as step:
            strategy.train_step(experiment.batch(1, slice(1)), 1, 1.0)
    return rollout, step


@pytest.mark.full
def test_the_host_waits_once_a_token():
    assert apart(watched, Mesh(), 1, True)[0].waits == ["copy to cpu"] * TOKENS


@pytest.mark.full
@pytest.mark.parametrize("holds_whole", [True, False])
def test_weights_that_fit_are_gathered_once_for_a_rollout(holds_whole):
    rollout, step = (
        each.collectives["all_gather", (0, 1, 2, 3)] for each in apart(watched, Mesh(zero_stage=3), 4, holds_whole)
    )
    assert rollout == 4 * (1 if holds_whole else TOKENS)  # three blocks, and the ends
    assert step == 4 + 3, "training must release each block again"


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter):
            self.counts[args[0]] += 1
        return operator(*args, **kwargs or {})


def test_a_weight_is_cast_once_for_a_rollout_and_anew_for_the_next():
    spec = Experiment(precision="bf16_mixed").spec()
    strategy = Mesh().start(spec, Mesh().arrange(spec, 1), None)
    with Casts() as casts:
        generate(strategy)
        generate(strategy)
    assert casts.counts[strategy.parameters["blocks.0.mlp.up.weight"]] == 2
    assert strategy.module.training


def adapted(base, precision, holds_matrices):
    spec = Experiment(precision=precision).spec()
    lora, drawn = Lora(rank=2, base=base).apply(spec.model, *spec.precision), spec.initial_weight

    def weight(name):
        return lora.drawn(0, name) + 0.05 if name in lora.own_shapes else lora.rounded(name, drawn(name))

    spec = replace(spec, adapted=lora, initial_weight=weight, generation=Budget(1e9, 1, 1, True, holds_matrices))
    return Mesh().start(spec, Mesh().arrange(spec, 1), None)


@pytest.mark.parametrize(("base", "precision"), [("auto", "fp32"), ("nf4", "fp32"), ("nf4", "bf16_mixed")])
def test_an_adapter_is_prepared_once_for_each_rollout(monkeypatch, base, precision):
    kept, plain = (adapted(base, precision, holds) for holds in (True, False))
    logits, decodings, decode = [], [], layers._decoded
    monkeypatch.setattr("lmexp.models.generate.choose_tokens", lambda each, *_: logits.append(each) or [1] * len(each))
    monkeypatch.setattr(layers, "_decoded", lambda *given: decodings.append(1) or decode(*given))
    for step in (1, 2):
        logits.clear(), decodings.clear()
        generate(kept)
        assert len(decodings) == 3 * 7
        generate(plain)
        torch.testing.assert_close(logits[:TOKENS], logits[TOKENS:])
        for each in (kept, plain):
            each.train_step(Experiment().batch(step), step, 1.0)


def test_rollouts_are_cut_to_few_lengths_for_a_compiler():
    spec = replace(Experiment().spec(), seq_len=100)
    for compiles, lengths in ((False, [*range(8, 100, 8), 100]), (True, [32, 64, 96, 100])):
        strategy = Inference(replace(spec, compile=compiles), Mesh().arrange(spec, 1))
        assert all(strategy.length_for(tokens) >= tokens for tokens in range(1, 101))
        assert sorted(set(map(strategy.length_for, range(1, 101)))) == lengths


@pytest.mark.parametrize(("memory_gb", "length"), [(80, 1024), (80, 16384), (48, 1024)])
def test_a_batch_fills_the_memory_that_the_weights_leave(memory_gb, length):
    job = ["model=llama_7b", "data=c4", "data.seq_len=64", "precision=fp32", "optimizer=sgd", "optimizer.momentum=0"]
    run = run_without_downloads(compose([*job, "hw=cuda", f"hw.memory_gb={memory_gb}"]))
    rows = rows_at_once(run.workload.generation(run.dims), "cuda", True, 256, length)
    weights, cache = 4 * 6.738e9, rows * length * 32 * 2 * 4096 * 4
    assert 0.7 < (weights + cache) / (memory_gb * 1e9) < 0.85


@pytest.mark.parametrize(
    "shape",
    [{"mlp": partial(MoE, experts=2)}, {"branch_norms": "both", "norm": "layer"}, {"post_norm": True, "norm": "layer"}],
)
def test_cudas_autocast_does_not_widen_a_16_bit_stream(shape):
    model, hidden = decoder(**shape).bfloat16(), torch.ones(2, 4, 32, dtype=torch.bfloat16)
    context = Context(hidden[..., 0].long())
    with torch.autocast("cpu", torch.bfloat16), WidensLikeCuda():
        assert model.run_block(0, hidden, context).dtype == torch.bfloat16


class WidensLikeCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, kwargs = function(*args, **kwargs or {}), kwargs or {}
        widens = function.__name__ in ("sum", "layer_norm", "rms_norm") and "dtype" not in kwargs
        return result.float() if widens and result.is_floating_point() else result
