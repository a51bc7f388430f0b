import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lmexp.data import Bytes
from lmexp.errors import UserError
from lmexp.models import Decoder, export_model, materialise, open_weights, starting_weights
from lmexp.models.hub.causal_lm import ISOLATES_BY_POSITION
from tests.models.helpers import (
    VOCABULARY,
    Tensors,
    assert_documents_are_isolated,
    assert_generates_as_without_a_cache,
    load_hf,
    meta_decoder,
    meta_hf,
    token_ids,
    transformers_model,
)

pytestmark = pytest.mark.full

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
AS_DECODER = [
    ("llama", {}),
    ("llama", {"tie_word_embeddings": True, "head_dim": 16, "rms_norm_eps": 0.01}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("llama", {"rope_parameters": LLAMA3}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {}),
    ("qwen3", {"head_dim": 16}),
    ("gpt2", {}),
    ("gpt2", {"activation_function": "gelu", "tie_word_embeddings": False, "n_inner": 40}),
]
AS_HF_CAUSAL_LM = [
    ("llama", {"hidden_act": "gelu"}),
    ("llama", {"attention_bias": True}),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0, "truncate": False}}),
    ("gemma3_text", {"final_logit_softcapping": 2.0, "head_dim": 8}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.1, "head_dim": 8}),
    ("granite", {"logits_scaling": 4.0}),
    ("mixtral", {"num_local_experts": 3, "router_jitter_noise": 0.01}),
    ("olmoe", {"num_experts": 3, "num_experts_per_tok": 2, "clip_qkv": 0.5}),
    ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]}),
    ("gpt_neox", {}),
    ("opt", {"ffn_dim": 48}),
    ("bloom", {}),
    ("mamba", {}),
]
LLAMA_SHAPE = {"kv_heads": 2, "mlp_width": 48, "norm_eps": 1e-6}


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours(token_ids()), theirs(token_ids()).logits, atol=1e-4, rtol=1e-4)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def llama(tmp_path):
    return transformers_model("llama", tmp_path)


@pytest.mark.parametrize(("kind", "options"), AS_DECODER + AS_HF_CAUSAL_LM)
def test_logits_equal_transformers_alone_and_packed(tmp_path, kind, options):
    theirs, ours = transformers_model(kind, tmp_path, **options), load_hf(tmp_path)
    assert isinstance(ours, Decoder) == ((kind, options) in AS_DECODER)
    assert len(ours.block_modules()) == 2
    assert_same_logits(ours, theirs)
    assert_documents_are_isolated(ours, lambda ids: theirs(ids).logits)


@pytest.mark.parametrize("kind", sorted(ISOLATES_BY_POSITION))
def test_each_family_trusted_with_packed_rows_isolates_them(kind):
    from lmexp.models.hub.causal_lm import HFCausalLM

    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8} if "moe" in kind else {}
    theirs = transformers_model(kind, **experts)
    ours = HFCausalLM(type(theirs.config).from_dict(theirs.config.to_dict())).eval()  # with the default kernel
    ours.transformer.load_state_dict(theirs.state_dict())
    assert_documents_are_isolated(ours, ours)
    assert_generates_as_without_a_cache(ours, ours)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_real_checkpoint_has_its_logits(name):
    from transformers import AutoModelForCausalLM

    ours = load_hf(name)
    assert isinstance(ours, Decoder) and len(ours.resolved_config["revision"]) == 40
    assert_same_logits(ours, AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))


@pytest.mark.parametrize("kind", ["llama", "gemma", "mamba"])
def test_what_is_settled_rebuilds_the_model_without_its_folder(tmp_path, kind):
    transformers_model(kind, tmp_path / "model")
    first = load_hf(tmp_path / "model", vocab_size=VOCABULARY + 2)
    shutil.rmtree(tmp_path / "model")
    again = meta_hf(**json.loads(json.dumps(first.resolved_config)))
    assert again.resolved_config == first.resolved_config and again.vocab_size == VOCABULARY + 2
    assert materialise(again, first.get_parameter).eval()(token_ids()).equal(first(token_ids()))


@pytest.mark.parametrize(
    ("kind", "options"), [("gemma", {}), ("mamba", {}), *AS_HF_CAUSAL_LM[4:5], *AS_HF_CAUSAL_LM[7:8]]
)
def test_fresh_weights_follow_the_models_own_rules(tmp_path, kind, options):
    config = transformers_model(kind, tmp_path, **options).config
    ours, again = (load_hf(tmp_path, pretrained=False) for _ in range(2))
    for name, theirs in type(ours.transformer)(config).named_parameters():
        weight = ours.transformer.get_parameter(name)
        assert weight.equal(again.transformer.get_parameter(name))
        assert weight.square().mean().sqrt().item() == pytest.approx(theirs.square().mean().sqrt().item(), rel=0.3)


def test_a_learned_buffer_is_loaded_as_a_frozen_parameter(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    theirs = transformers_model("glm4_moe", moe_intermediate_size=8, head_dim=8, **experts)
    theirs.model.layers[1].mlp.gate.e_score_correction_bias += torch.tensor([0.0, 5.0, 0.0, 5.0])
    theirs.save_pretrained(tmp_path)
    ours = load_hf(tmp_path)
    assert_same_logits(ours, theirs)
    assert sum(not weight.requires_grad for weight in ours.parameters()) == 1


@pytest.mark.parametrize("kind", ["gpt2", "opt"])
def test_embeddings_can_be_frozen_and_dropout_replaced(tmp_path, kind):
    transformers_model(kind, tmp_path)
    model = load_hf(tmp_path, freeze_embeddings=True, dropout=0.0).train()
    assert [weight.shape for weight in model.parameters() if not weight.requires_grad] == [(VOCABULARY, 32)]
    assert model(token_ids()).equal(model(token_ids()))
    assert model.context_length == 64


@pytest.mark.parametrize("form", ["sharded", "pickled", "windows config"])
def test_other_ways_of_saving_load_the_same(tmp_path, form):
    theirs = transformers_model("llama", tie_word_embeddings=True)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB" if form == "sharded" else "1GB")
    if form == "pickled":
        (tmp_path / "model.safetensors").unlink()
        stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
        torch.save(theirs.state_dict() | stale, tmp_path / "pytorch_model.bin")
    if form == "windows config":
        config = tmp_path / "config.json"
        config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_logits(load_hf(tmp_path), theirs)


@pytest.mark.parametrize("kind", ["llama", "gemma"])
@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("model.layers.1.mlp.up_proj.weight", None),
        ("model.layers.1.mlp.up_proj.weight", torch.zeros(3, 32)),
        ("model.layers.2.mlp.up_proj.weight", torch.zeros(48, 32)),
        ("model.embed_tokens.weight", torch.zeros(VOCABULARY - 1, 32)),
        ("lm_head.weight", torch.zeros(VOCABULARY, 32)),
    ],
    ids=["missing", "misshapen", "extra", "short", "untied"],
)
def test_a_faulty_tensor_is_refused_by_its_name_in_the_file(tmp_path, kind, key, damage):
    transformers_model(kind, tmp_path, tie_word_embeddings=True)
    tensors = load_file(tmp_path / "model.safetensors") | {key: damage}
    save_file({key: value for key, value in tensors.items() if value is not None}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=key):
        starting_weights(meta_hf(tmp_path), 0)


def test_a_missing_expert_is_refused(tmp_path):
    transformers_model("mixtral", tmp_path, num_local_experts=3)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.0.block_sparse_moe.experts.1.w1.weight"]
    save_file(tensors, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="missing or misshapen"):
        starting_weights(meta_hf(tmp_path, wrapped=True), 0)


def test_a_checkpoint_starts_a_matching_decoder(tmp_path, llama):
    model = meta_decoder(**LLAMA_SHAPE)
    assert_same_logits(materialise(model, starting_weights(model, 0, open_weights(tmp_path, model))), llama)


@pytest.mark.parametrize(
    ("options", "override"),
    [({"heads": 2, "kv_heads": 1}, "model.heads=4 model.kv_heads=2"), ({"rotary_base": 5.0}, "base=10000.0")],
)
def test_a_difference_that_shapes_do_not_show_is_refused(tmp_path, llama, options, override):
    with pytest.raises(UserError, match=override):
        open_weights(tmp_path, meta_decoder(**LLAMA_SHAPE | options))


def test_a_wrapped_model_refuses_a_checkpoint_that_computes_otherwise(tmp_path):
    transformers_model("granite", tmp_path / "a", logits_scaling=2.0)
    transformers_model("granite", tmp_path / "b", logits_scaling=4.0)
    with pytest.raises(UserError, match="logits_scaling=4"):
        open_weights(tmp_path / "b", meta_hf(tmp_path / "a"))


def test_deepspeed_layer_files_load_as_their_llama(tmp_path, llama):
    base, folder = llama.model, tmp_path / "layers"
    files = [{"tok_embeddings": base.embed_tokens}]
    for block in base.layers:
        files.append({f"attention.w{name}": getattr(block.self_attn, f"{name}_proj") for name in "qkvo"})
        mlp = block.mlp.gate_proj, block.mlp.down_proj, block.mlp.up_proj
        files[-1] |= {f"feed_forward.w{number}": layer for number, layer in enumerate(mlp, 1)}
        files[-1] |= {"attention_norm": block.input_layernorm, "ffn_norm": block.post_attention_layernorm}
    files.append({"norm": base.norm, "output": llama.lm_head})
    folder.mkdir()
    for number, layers in enumerate(files):
        tensors = {f"{name}.weight": layer.weight for name, layer in layers.items()}
        torch.save(tensors, folder / f"layer_{number:02}-model_states.pt")
    model = meta_decoder(**LLAMA_SHAPE)
    assert_same_logits(materialise(model, starting_weights(model, 0, open_weights(folder, model))), llama)
    (folder / "layer_02-model_states.pt").unlink()
    with pytest.raises(UserError, match=r"Missing from .*layer_02-model_states\.pt"):
        open_weights(folder, model)


def test_a_pickle_that_would_run_code_is_refused(tmp_path, llama):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="could run code"):
        load_hf(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("model.safetensors", None, "Found no weights"),
        ("config.json", "{\n<html>", r"config\.json:2"),
        ("config.json", None, r"has no config\.json"),
    ],
)
def test_a_broken_folder_is_explained(tmp_path, llama, file, content, message):
    (tmp_path / file).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(UserError, match=message):
        load_hf(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "sees later tokens"),
        ({"is_causal": False}, "sees later tokens"),
        ({"model_type": "t5"}, "cannot run as a causal"),
        ({"model_type": "unheard_of"}, "does not know the model_type"),
        ({"model_type": None}, "names no model_type"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"quantization_config": {"quant_method": "gptq"}}, "stored quantized"),
        ({"note": {"_target_": "os.getcwd"}}, "could run code"),
        ({"note": "${oc.env:HOME}"}, "could run code"),
    ],
)
def test_a_config_that_cannot_be_trained_is_refused(tmp_path, llama, changes, message):
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        meta_hf(tmp_path)


def test_a_missing_folder_is_explained(tmp_path):
    with pytest.raises(UserError, match="there is no such folder"):
        meta_hf(tmp_path / "absent")


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class DoubledConfig(LlamaConfig):
    model_type = "doubled"

class Doubled(LlamaForCausalLM):
    config_class = DoubledConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = 2 * output.logits
        return output
"""


@pytest.fixture
def remote_code(tmp_path, llama, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "doubled.py").write_text(REMOTE_CODE)
    return lambda ids: 2 * llama(ids).logits


def test_remote_code_runs_only_when_asked_for_and_is_exported(tmp_path, remote_code):
    classes = {"AutoConfig": "doubled.DoubledConfig", "AutoModelForCausalLM": "doubled.Doubled"}
    edit_config(tmp_path, model_type="doubled", auto_map=classes)
    with pytest.raises(UserError, match=r"model\.trust_remote_code=true"):
        meta_hf(tmp_path)
    assert not (tmp_path / "modules").exists()
    model = load_hf(tmp_path, trust_remote_code=True)
    assert_documents_are_isolated(model, remote_code)
    export_model(model, Tensors(model.named_parameters()), Bytes(), tmp_path / "out")
    assert_documents_are_isolated(load_hf(tmp_path / "out", trust_remote_code=True), remote_code)


def test_trusted_code_is_not_mistaken_for_the_llama_whose_config_it_uses(tmp_path, remote_code):
    (tmp_path / "doubled.py").write_text(REMOTE_CODE.replace("= DoubledConfig", "= LlamaConfig"))
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "doubled.Doubled"})
    assert_documents_are_isolated(load_hf(tmp_path, trust_remote_code=True), remote_code)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_opening_a_model_prints_no_warnings(lmexp, tmp_path, kind):
    transformers_model(kind, tmp_path / "base")
    Bytes().save(tmp_path / "base")
    (tmp_path / "base/lmexp_tokenizer.json").unlink()  # so that transformers opens the tokenizer too
    assert lmexp("generate", "base", "--prompt", "one", "--max-tokens=1").stderr == ""


def test_a_family_without_masks_runs_at_most_twice_the_tokens_and_shows_monitors_each_once(tmp_path):
    theirs, ours = transformers_model("bloom", tmp_path), load_hf(tmp_path)
    lengths, ids, sizes, shown = [3, 2, 28, *[1] * 9, 9, 6, 7], token_ids(1, 64), [], []
    positions = torch.cat([torch.arange(each) for each in lengths])[None]

    def watch(block, inputs, output):
        sizes.append(output[0].shape[:2].numel())
        shown.append(len(ours.real_tokens(output[0], torch.arange(64)[None] < 57)))

    ours.block_modules()[0].register_forward_hook(watch)
    found, expected = ours(ids, positions), torch.cat([theirs(each).logits for each in ids.split(lengths, 1)], 1)
    assert sum(sizes) <= 2 * 64 and sum(shown) == 57
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    for logits in (found, expected):
        logits.square().mean().backward()
    gradients = ([each.grad for each in model.parameters()] for model in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
