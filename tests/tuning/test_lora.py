import shutil

import pytest
import torch
from torch.nn import functional

import lmexp as api
from lmexp.adapters.formats import FORMATS, nf4_levels
from lmexp.adapters.layers import LowRank, Packed
from lmexp.config import compose
from lmexp.errors import UserError
from lmexp.models.layers import mix_in
from lmexp.run import Run
from lmexp.run.start import find_start
from tests.experiments import assert_close
from tests.harness import read_checkpoint, read_metrics
from tests.models.helpers import token_ids
from tests.tuning.support import assert_same_logits, made_by_peft, saved_model, stock, with_peft, write_lines

LORA = ["adapter=lora", "adapter.rank=4", "adapter.alpha=6"]
IDS = token_ids()


@pytest.mark.full
@pytest.mark.parametrize(("kind", "match"), [("llama", "*"), ("gemma2", "[q_proj,layers.1.mlp.*]"), ("gpt2", "mlp.*")])
def test_an_export_gives_the_same_logits_merged_and_in_peft(lmexp, hub, text, kind, match):
    saved_model(base := lmexp.folder / "base", kind)
    experiment = [*hub, f"model.name={base}", *text, *LORA, f"adapter.match={match}", "adapter.rslora=true"]
    lmexp(*experiment, "optimizer.lr=0.5", "train.steps=3", "run.dir=run")
    lmexp("export", "run", "merged")
    lmexp("export", "run", "adapter", "--adapter")
    ours = api.load(lmexp.folder / "run")[0](IDS)
    assert (ours - stock(base)(IDS).logits).abs().max() > 0.01
    assert_same_logits(ours, stock(lmexp.folder / "merged")(IDS).logits)
    assert_same_logits(ours, with_peft(base, lmexp.folder / "adapter")(IDS).logits)
    assert_same_logits(ours, api.load(lmexp.folder / "adapter")[0](IDS))
    assert all(".lora_" in name for name in read_checkpoint(lmexp.folder / "run", ""))
    assert lmexp("eval", "run", "--json").json["val/loss"] == pytest.approx(
        read_metrics(lmexp.folder / "run", "val/loss")[-1]
    )


@pytest.mark.full
def test_an_adapter_of_pefts_goes_on_training_as_in_peft(lmexp, hub, base, text):
    made_by_peft(base, lmexp.folder / "theirs", target_modules=["q_proj", "o_proj", "down_proj"])
    experiment = [*hub, *text, "data.isolate_documents=false", "init_from=theirs", "train.steps=1"]
    assert "set adapter.rank=" in lmexp(*experiment, "adapter=lora", "adapter.rank=99", status=2).output
    lmexp(*experiment, "adapter=lora", "run.dir=run")

    rows, model = (
        lmexp("data", *hub, *text, "data.isolate_documents=false", "--json").json["rows"],
        with_peft(base, lmexp.folder / "theirs", is_trainable=True),
    )
    ids, targets = (torch.tensor([row[key] for row in rows]) for key in ("input_ids", "targets"))
    functional.cross_entropy(model(ids).logits.mT, targets).backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    assert_same_logits(api.load(lmexp.folder / "run")[0](IDS), model(IDS).logits)


@pytest.mark.full
def test_a_changed_base_is_refused_and_a_moved_one_is_found(lmexp, hub, base, text):
    shutil.copytree(base, lmexp.folder / "base")
    lmexp(*hub, "model.name=base", *text, *LORA, "train.steps=2", "train.stop_at=1", "run.dir=run")
    shutil.copytree(base, lmexp.folder / "moved")
    changed = stock(base)
    changed.model.layers[1].mlp.up_proj.weight.data[3, 3] += 0.01
    changed.save_pretrained(lmexp.folder / "base")
    shutil.rmtree(lmexp.folder / "run" / "kept")  # as in a run of 0.2
    for command in (["resume", "run"], ["fork", "run"], ["generate", "run"], ["export", "run", "out"]):
        assert "The base has other weights" in lmexp(*command, status=2).stderr
    lmexp("resume", "run", "adapter.base_path=moved")
    lmexp("export", "run", "out")


@pytest.mark.full
def test_an_adapter_on_a_run_is_continued_or_merged_by_the_next(lmexp, small):
    experiment = [*small, "optimizer=adamw", "optimizer.lr=0.01", "train.steps=2"]
    lmexp(*experiment, "run.dir=base")
    lmexp(*experiment, *LORA, "adapter.base=int8", "init_from=base", "run.dir=first")
    still = [*experiment, "optimizer.lr=0", "init_from=first"]
    lmexp(*still, *LORA, "run.dir=continued")
    lmexp(*still, "run.dir=merged")
    assert "use init_from=" in lmexp("fork", "first", "adapter=none", "train.steps=3", status=2).stderr
    lmexp(*experiment, "seed=1", "run.dir=other")
    assert (
        "hold different weights"
        in lmexp(*experiment, *LORA, "init_from=base", "adapter.base_path=other", status=2).stderr
    )
    again = [*experiment, *LORA, "adapter.base=int8", "init_from=base", "adapter.base_path=other", "run.dir=first"]
    assert "base has other weights" in lmexp(*again, status=2).stderr
    first, _ = api.load(lmexp.folder / "first")
    shutil.rmtree(lmexp.folder / "first")
    for name in ("continued", "merged"):
        assert_same_logits(api.load(lmexp.folder / name)[0](IDS), first(IDS))
    shutil.rmtree(lmexp.folder / "base")
    assert_same_logits(api.load(lmexp.folder / "continued")[0](IDS), first(IDS))
    shutil.rmtree(lmexp.folder / "continued" / "kept")
    assert "The adapter's base is gone" in lmexp("generate", "continued", status=2).stderr


@pytest.mark.full
@pytest.mark.parametrize(("kind", "base_format"), [("gpt2", "bf16"), ("gemma2", "int8")])
def test_a_packed_base_trains_as_its_floats_do(lmexp, hub, text, kind, base_format):
    saved_model(base := lmexp.folder / "base", kind)
    experiment = [
        *hub,
        f"model.name={base}",
        "model.dropout=0",
        *text,
        *LORA,
        f"adapter.base={base_format}",
        "train.steps=2",
    ]
    lmexp(*experiment, "parallel=fsdp", "run.dir=packed")
    assert (
        "no memory is saved"
        in lmexp(*experiment, "parallel=deepspeed", "parallel.zero_stage=3", "run.dir=floats").stderr
    )
    assert_close(lmexp.folder / "packed", lmexp.folder / "floats", 1e-5)


def test_nf4_is_torchaos_without_its_second_rounding_of_the_scales():
    from torchao.quantization import to_nf4

    matrix = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    theirs = to_nf4(matrix)
    torch.testing.assert_close(nf4_levels(), theirs.nf4, atol=1e-4, rtol=0)
    assert (FORMATS["nf4"].encode(matrix)[:, :64].flatten() == theirs.quantized_data).float().mean() > 0.998
    assert FORMATS["nf4"].rounded(matrix).dist(matrix) <= theirs.get_original_weight().dist(matrix)


@pytest.mark.parametrize(("name", "error"), [("bf16", 0.003), ("int8", 0.01), ("nf4", 0.1)])
@pytest.mark.parametrize("shape", [(1, 65), (5, 70), (3, 128)])
def test_a_format_rounds_once_and_takes_the_bytes_that_it_says(name, error, shape):
    form, matrix = FORMATS[name], torch.randn(shape, generator=torch.Generator().manual_seed(0))
    matrix[1:2] = 0
    packed, rounded = form.encode(matrix), form.rounded(matrix)
    assert packed.shape == (shape[0], form.row_bytes(shape[1])) and form.encode(rounded).equal(packed)
    assert 0 < rounded.dist(matrix) < error * matrix.norm()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("adapter.match=[q_proj,attn.qq]", "pattern 'attn.qq', which fits no linear layer"),
        ("adapter.match=q_porj", "The closest names are q_proj"),
        ("quantize=int8_mixed", "adapter.base=int8 or nf4"),
        ("data=chat data.template=instructlab", "could not learn the added tokens.*without an adapter"),
    ],
)
def test_a_mistake_is_refused_before_launch(tmp_path, hub, overrides, message):
    path = write_lines(tmp_path / "chats.jsonl", [{"prompt": "a", "completion": "b", "text": "c" * 999}] * 9)
    with pytest.raises(UserError, match=message):
        find_start(Run(compose([*hub, *LORA, "data=text", f"data.path={path}", *overrides.split()])), None)


def test_plan_counts_the_adapter_alone_as_trained_and_saved(lmexp, hub, text):
    plans = {
        name: lmexp("plan", *hub, *text, *LORA, f"adapter.base={name}", "--json").json for name in ("auto", "int8")
    }
    features = 2 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 48))
    assert (plans["auto"]["trainable_parameters"], plans["auto"]["checkpoint_bytes"]) == (4 * features, 16 * features)
    matrices, rows = 2 * 32 * (32 + 32 + 16 + 16 + 3 * 48), 2 * (32 + 32 + 16 + 16 + 48 + 48 + 32)
    assert plans["auto"]["memory"]["weights"] - plans["int8"]["memory"]["weights"] == 3 * matrices - 4 * rows


def test_an_update_below_bf16s_resolution_is_not_rounded_away():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(64, 256, bias=False).requires_grad_(False), torch.randn(4, 64, 64)
    mix_in(LowRank, layer)
    layer.lora_a, layer.lora_b = torch.nn.Linear(64, 4, bias=False), torch.nn.Linear(4, 256, bias=False)
    layer.plain_class, layer.lora_dropout, outputs = torch.nn.Linear, 0.0, []
    for layer.lora_scale in (0.0, 1e-3):
        with torch.autocast("cpu"):
            outputs.append(layer(inputs).float())
    exact = 1e-3 * layer.lora_b(layer.lora_a(inputs))
    share_that_arrives = ((outputs[1] - outputs[0]) * exact).sum() / exact.square().sum()
    assert share_that_arrives.item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("base", ["int8", "nf4"])
def test_a_compiled_layer_keeps_no_decoded_weight(base):
    layer, matrix, held = torch.nn.Linear(256, 512, bias=False), torch.randn(512, 256), []
    mix_in(Packed, layer)
    layer.format, layer.weight = FORMATS[base], torch.nn.Parameter(FORMATS[base].encode(matrix), requires_grad=False)
    inputs = torch.randn(4, 256, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: held.append(each.nbytes) or each, lambda each: each):
        outputs = torch.compile(layer, backend="aot_eager", fullgraph=True)(inputs)
    assert layer.weight.nbytes <= sum(held) < 1.1 * layer.weight.nbytes
    plain = inputs @ FORMATS[base].rounded(matrix).T
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (outputs, plain)))


@pytest.mark.parametrize(("version", "packs"), [("2.11.0+cu128", False), ("2.12.0", True)])
def test_fsdp_is_given_bytes_only_where_it_can_take_them(small, monkeypatch, version, packs):
    run = Run(compose([*small, "parallel=fsdp"]))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert run.layout.arrange(run.spec, 2).packs_base is packs
