"""Adapters that come from peft or go to it, held to the logits that peft and transformers compute."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import lmexp as api
from lmexp.config import compose
from lmexp.errors import UserError
from lmexp.models import LanguageModel, meta_parameters, weight_uses
from lmexp.run import Run
from lmexp.run.start import find_start
from tests.harness import read_checkpoint
from tests.tuning.adapters import (
    IDS,
    LORA,
    TEXT_MODELS,
    WITH_VISION,
    edit_config,
    export,
    logits_of,
    saved_family,
)
from tests.tuning.support import assert_same_logits, made_by_peft, saved_model, stock, with_peft

pytestmark = pytest.mark.full


@pytest.mark.parametrize("start", [True, "gaussian", "orthogonal", "mica", "nora"])
def test_a_start_that_leaves_the_base_alone_is_read(tmp_path, base, start):
    theirs = made_by_peft(base, tmp_path, init_lora_weights=start)
    for name, weight in theirs.named_parameters():
        weight.data += 0.1 * torch.randn(weight.shape) * (".lora_" in name)
    theirs.save_pretrained(tmp_path)
    edit_config(tmp_path, next_years_method=None)
    assert_same_logits(logits_of(tmp_path), theirs(IDS).logits)


def test_gpt2s_fused_adapter_is_read(tmp_path):
    saved_model(tmp_path / "base", "gpt2")
    theirs = made_by_peft(tmp_path / "base", tmp_path / "theirs", target_modules=["c_attn"], fan_in_fan_out=True)
    assert_same_logits(logits_of(tmp_path / "theirs"), theirs(IDS).logits)


def test_safetensors_go_before_a_pickle(tmp_path, base):
    made_by_peft(base, tmp_path)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    torch.save({key: -2 * tensor for key, tensor in tensors.items()}, tmp_path / "adapter_model.bin")
    for file in ("adapter_model.safetensors", "adapter_model.bin"):
        assert_same_logits(logits_of(tmp_path), with_peft(base, tmp_path)(IDS).logits)
        (tmp_path / file).unlink()
    with pytest.raises(UserError, match="but no weights"):
        api.load(tmp_path)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"init_lora_weights": "astra"}, "init_lora_weights=astra, which changed the weights of its base"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the weights of its base"),
        ({"kasa_config": {"beta": 1e-4}}, "changed the weights of its base"),
        ({"init_lora_weights": "next_years"}, "next_years, which lmexp does not know"),
        ({"next_years_method": True}, "next_years_method=True, which lmexp does not know"),
        ({"use_dora": True}, "use_dora=True, which computes another update"),
        ({"trainable_token_indices": [1]}, "trained weights of the base too"),
        ({"task_type": "SEQ_CLS"}, "another task"),
        ({"peft_type": "IA3", "feedforward_modules": ["down_proj"]}, "IA3, which is another method"),
    ],
)
def test_what_is_not_known_to_be_plain_lora_is_refused(tmp_path, base, fields, reason):
    made_by_peft(base, tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(UserError, match=reason):
        api.load(tmp_path)


@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_outside_the_blocks_is_to_be_merged(tmp_path, base, layer):
    made_by_peft(base, tmp_path, target_modules=["q_proj", layer])
    with pytest.raises(UserError, match=f"adapts (model.)?{layer}, and lmexp takes only .* blocks. Merge it with peft"):
        api.load(tmp_path)


def test_an_adapter_is_told_apart_from_a_model_and_from_anothers_adapter(tmp_path, base):
    made_by_peft(base, adapter := tmp_path / "adapter")
    with pytest.raises(UserError, match=r"is an adapter in peft's format.*as init_from"):
        Run(compose(["model=hf", f"model.name={adapter}"]))
    saved_model(tmp_path / "shallow", num_hidden_layers=1)
    with pytest.raises(UserError, match=f"It was made for {base}"):
        api.load(adapter, f"model.name={tmp_path / 'shallow'}")


@pytest.mark.parametrize("kind", [*TEXT_MODELS, *WITH_VISION])
@pytest.mark.filterwarnings("ignore:.*Found unexpected adapter keys")  # those for the other class
def test_every_update_trains_and_both_exports_serve_the_checkpoints_class(tmp_path, train, kind):
    from peft import PeftModel

    original = saved_family(base := tmp_path / "base", kind)
    run = train("run", f"model.name={base}", *LORA, "optimizer.lr=0.5")
    assert all(weight.any() for weight in read_checkpoint(run, "model/").values())
    ours = logits_of(run)
    assert (ours - original(IDS).logits).abs().max() > 0.01
    export(run, adapter := tmp_path / "adapter", "--adapter")
    export(run, merged := tmp_path / "merged")
    whole = type(original).from_pretrained(merged)
    for theirs in (
        whole,
        with_peft(base, adapter),
        PeftModel.from_pretrained(type(whole).from_pretrained(base), adapter),
    ):
        assert_same_logits(ours, theirs(IDS).logits)
    towers = {name: value for name, value in original.state_dict().items() if "vis" in name}
    assert bool(towers) == (kind in WITH_VISION)
    assert all(whole.state_dict()[name].equal(value) for name, value in towers.items())


def test_an_export_says_that_it_lacks_a_tower_whose_checkpoint_is_gone(tmp_path, train, capsys):
    original = saved_family(base := tmp_path / "base", "qwen3_5")
    run = train("run", f"model.name={base}")
    shutil.rmtree(run / "kept")
    base.rename(tmp_path / "moved")
    export(run, tmp_path / "text")
    assert "without any vision tower" in " ".join(capsys.readouterr().err.split())
    export(run, tmp_path / "whole", f"model.name={tmp_path / 'moved'}")
    for theirs in (stock(tmp_path / "text"), type(original).from_pretrained(tmp_path / "whole")):
        assert_same_logits(logits_of(run), theirs(IDS).logits)


def test_an_adapter_made_on_the_checkpoints_class_is_read(tmp_path):
    whole = saved_family(base := tmp_path / "base", "qwen3_5")
    theirs = made_by_peft(base, tmp_path / "theirs", type(whole).from_pretrained(base), target_modules=["down_proj"])
    assert_same_logits(logits_of(tmp_path / "theirs"), theirs(IDS).logits)


def test_a_weight_that_the_model_reads_is_neither_adapted_nor_packed(tmp_path, hub, text, train):
    saved_family(base := tmp_path / "base", "mamba")
    theirs = made_by_peft(base, tmp_path / "theirs", target_modules=["x_proj", "dt_proj"])
    assert_same_logits(logits_of(tmp_path / "theirs"), theirs(IDS).logits)
    with pytest.raises(UserError, match="reads the weight of dt_proj directly"):
        find_start(Run(compose([*hub, *text, f"model.name={base}", *LORA, "adapter.match=*"])), None)
    run = train("run", f"model.name={base}", *LORA, "adapter.match=[x_proj,out_proj]", "precision=bf16_mixed")
    assert all(weight.any() for weight in read_checkpoint(run, "model/").values())
    with pytest.raises(ValueError, match="incompatible with Mamba"):
        made_by_peft(base, tmp_path / "refused", target_modules=["out_proj"])
    with pytest.raises(UserError, match="peft refuses an adapter on out_proj"):
        export(run, tmp_path / "adapter", "--adapter")


def test_a_model_of_ones_own_is_asked_what_it_does_with_its_weights():
    class Own(LanguageModel):
        vocab_size = 9

        def __init__(self):
            super().__init__()
            self.tokens, self.attention = torch.nn.Embedding(9, 8), torch.nn.MultiheadAttention(8, 2)
            self.cast, self.plain, self.idle = (torch.nn.Linear(8, 8) for _ in range(3))

        def block_modules(self):
            return [self]

        def forward(self, inputs, positions, targets, per_row):
            hidden = self.plain(self.tokens(inputs))
            hidden = hidden if hidden.isnan().any() else self.cast(hidden.to(self.cast.weight.dtype))
            return self.attention(hidden, hidden, hidden)[0]

    with meta_parameters():
        model = Own()
    assert weight_uses(model) == ({"cast", "attention.out_proj"}, {"attention.out_proj"}, {"attention.out_proj"})


@pytest.mark.parametrize("starts_from", ["scratch", "hub"])
def test_an_exported_adapter_opens_on_the_run_that_is_its_base(tmp_path, hub, small, train, starts_from):
    model = hub[:2] if starts_from == "hub" else [each for each in small if each.startswith("model")]
    base = train("base", "data.seq_len=160", model=model)
    run = train("run", f"init_from={base}", *LORA, "optimizer.lr=0.5", model=[])
    ours, _ = api.load(run)
    export(run, adapter := tmp_path / "adapter", "--adapter")
    shutil.rmtree(run)
    loaded, _ = api.load(adapter)
    assert_same_logits(loaded(IDS), ours(IDS))
    assert loaded.trained_length == ours.trained_length
    assert_same_logits(logits_of(train("next", f"init_from={adapter}", *LORA, "optimizer.lr=0", model=[])), ours(IDS))
    export(base, tmp_path / "exported")
    assert_same_logits(with_peft(tmp_path / "exported", adapter)(IDS).logits, ours(IDS))
    assert_same_logits(logits_of(adapter, f"model.name={tmp_path / 'exported'}"), ours(IDS))
    shutil.rmtree(base)
    with pytest.raises(UserError, match=r"is gone from.*model.name=\.\.\."):
        api.load(adapter)
    with pytest.raises(UserError, match=r"is gone from.*model.name=\.\.\."):
        compose([f"init_from={adapter}"])
    train("base", "seed=1", "optimizer.lr=0.1", model=model)
    with pytest.raises(UserError, match="has other weights than those"):
        api.load(adapter)


def test_an_exported_qlora_adapter_is_read_onto_the_rounded_base(tmp_path, base, train, capsys):
    ours = logits_of(run := train("run", *LORA, "adapter.base=nf4"))
    export(run, adapter := tmp_path / "adapter", "--adapter")
    assert "trained on the base in nf4" in " ".join("".join(capsys.readouterr()).split())
    assert (ours - with_peft(base, adapter)(IDS).logits).abs().max() > 0.01
    assert_same_logits(logits_of(adapter), ours)
    assert_same_logits(logits_of(train("next", f"init_from={adapter}", *LORA, "optimizer.lr=0")), ours)


def test_an_adapter_whose_files_give_other_logits_is_not_exported(tmp_path, train, monkeypatch):
    def halving(tensors, *arguments, **options):
        save_file({key: tensor / 2 for key, tensor in tensors.items()}, *arguments, **options)

    run = train("run", *LORA, "optimizer.lr=0.5")
    export(run, tmp_path / "rounded", "--adapter", "--dtype", "bfloat16")
    monkeypatch.setattr("lmexp.adapters.peft_format.save_file", halving)
    with pytest.raises(UserError, match="gives other logits"):
        export(run, tmp_path / "adapter", "--adapter")
    assert not (tmp_path / "adapter").exists()
