"""The modern model against its definition, under the layouts, and through the commands that follow training."""

import functools

import pytest
import torch
from torch.nn import functional

from lmexp.models import Decoder
from lmexp.modern import ModernAttention, ModernEmbedding
from tests.experiments import assert_close
from tests.harness import Command, read_metrics

WIDTH, HEADS, VOCABULARY = 16, 2, 11


def by_definition(weights, ids):
    """Of one document, a token at a time."""

    def normed(values, name):
        return functional.rms_norm(values, values.shape[-1:], weights[f"{name}.weight"], 1e-5)

    def through(values, name):
        return values @ weights[f"{name}.weight"].T

    def rotated(heads):
        angles = torch.arange(len(ids))[:, None, None] * 100 ** -(torch.arange(4) / 4)
        turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    pairs = [(7919 * now ^ 104729 * (last + 1)) % (5 * VOCABULARY) for last, now in zip([-1, *ids], ids, strict=False)]
    x = (
        normed(weights["embedding.tokens.weight"][ids], "embedding.norm")
        + 5 * weights["embedding.bigrams.weight"][pairs]
    )
    for layer in range(3):
        inputs, name = normed(x, f"blocks.{layer}.attention_norm"), f"blocks.{layer}.attention"
        q, k, v = (through(inputs, f"{name}.{each}").view(len(ids), HEADS, 8) for each in "qkv")
        q, k = rotated(normed(q, f"{name}.q_norm")), rotated(normed(k, f"{name}.k_norm"))
        k[..., [2, 3, 6, 7]] = functional.pad(k, (0, 0, 0, 0, 1, -1))[..., [2, 3, 6, 7]]
        if layer != 1:
            v = v + 25 * weights[f"{name}.values.weight"][ids].view_as(v)
        shares = [(torch.einsum("hd,khd->kh", q[t], k[: t + 1]) / 8**0.5).softmax(dim=0) for t in range(len(ids))]
        heads = torch.stack([torch.einsum("kh,khd->hd", each, v[: len(each)]) for each in shares])
        x = x + through(heads.flatten(1), f"{name}.out")
        inner = through(normed(x, f"blocks.{layer}.mlp_norm"), f"blocks.{layer}.mlp.up")
        x = x + through(inner.relu() ** 2, f"blocks.{layer}.mlp.down")
    return through(normed(x, "head.norm"), "head.output")


@torch.no_grad()
def test_packed_documents_get_the_logits_of_the_definition():
    torch.manual_seed(0)
    shape = {"vocab_size": VOCABULARY, "width": WIDTH, "layers": 3, "heads": HEADS, "rotary_base": 100}
    model = Decoder(
        **shape, qk_norm=True, activation="squared_relu", embedding=ModernEmbedding, attention=ModernAttention
    )
    for weight in model.parameters():
        weight.normal_(mean=weight.ndim == 1, std=0.2)
    documents = [[3, 1, 4, 1, 5, 9], [2, 6, 0, 10]]
    positions = torch.cat([torch.arange(len(each)) for each in documents])
    logits = model(torch.tensor([documents[0] + documents[1]]), positions[None])[0]
    expected = torch.cat([by_definition(dict(model.named_parameters()), each) for each in documents])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


SAMPLES = ["monitor=samples", "monitor.samples.max_tokens=5", "monitor.samples.temperature=0"]
SAMPLES += ["monitor.samples.prompts=[the q]"]
SGD = ("optimizer=sgd", "optimizer.lr=0.003", "optimizer.weight_decay=0")  # the tables' gains make a step large


@pytest.fixture(scope="module")
def experiment(small):
    return ["experiment=modern", *small, "tokenizer=bytes", "train.steps=5", *SAMPLES]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, experiment):
    @functools.cache
    def run(*overrides):
        lmexp = Command(tmp_path_factory.mktemp("modern"))
        lmexp(*experiment, *overrides, "run.dir=run")
        return lmexp.folder / "run"

    return run


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    [
        "parallel=tp parallel.sequence_parallel=true train.activation_checkpointing=true",
        "parallel=fsdp parallel.cp=2",
    ],
)
def test_a_layout_equals_one_process(lmexp, experiment, one_process, layout):
    said = lmexp(*experiment, *SGD, *layout.split(), "train.micro_batch_size=2", "run.dir=run").output
    assert "whole" not in said
    assert_close(lmexp.folder / "run", one_process(*SGD), 1e-5)


@pytest.mark.full
def test_its_optimizer_resumes_across_layouts(lmexp, experiment, one_process):
    muon = ["optimizer.coefficients=polar_express", "optimizer.neuron_beta=0.9"]
    lmexp(*experiment, *muon, "parallel=fsdp", "parallel.tp=2", "hw.devices=4", "train.stop_at=2", "run.dir=run")
    lmexp("resume", "run", "hw.devices=null", "parallel=pipeline", "train.stop_at=3")
    lmexp("resume", "run", "parallel=ddp")
    assert_close(lmexp.folder / "run", one_process(*muon), 1e-4)


@pytest.mark.full
def test_its_weights_export_and_start_another_run(lmexp, small, one_process):
    lmexp("export", one_process(), "out")
    generated = lmexp("generate", "out", "--prompt", "the q", "--max-tokens", 5, "--temperature", 0).stdout
    assert generated.strip() == read_metrics(one_process(), "samples/0")[-1].strip()
    data = [each for each in small if not each.startswith("model.")]
    lmexp(*data, f"init_from={one_process()}", "adapter=lora", "train.steps=1", "run.dir=tuned")
    before = read_metrics(lmexp.folder / "tuned", "val/loss")[0]
    assert before == pytest.approx(read_metrics(one_process(), "val/loss")[-1], rel=1e-5)


@pytest.mark.full
def test_an_export_brings_its_settings_and_its_bpe_to_a_new_run(lmexp, small):
    data = [each for each in small if not each.startswith("model.")]
    recipe = ["experiment=modern", *small, "tokenizer.size=270", "train.steps=2"]
    lmexp(*recipe, "run.dir=base")
    lmexp("export", "base", "out")
    for name, overrides in {"same": recipe, "bare": [*data, "train.steps=1"]}.items():
        lmexp(*overrides, "init_from=out", f"run.dir={name}")
        before = read_metrics(lmexp.folder / name, "val/loss")[0]
        assert before == pytest.approx(read_metrics(lmexp.folder / "base", "val/loss")[-1], rel=1e-5)
    settings = lmexp.folder / "out" / "lmexp.yaml"
    settings.write_text(settings.read_text().replace("format_version: 1", "format_version: 99"))
    assert "99" in lmexp("plan", *data, "init_from=out", status=2).stderr
    for seed in (0, 1):
        assert ("its rows again" in lmexp("plan", *recipe, "init_from=base", f"seed={seed}").stderr) == (seed == 0)
