"""Windows, YaRN, Gemma 3, OLMo 2 and the mixtures of experts, as the built-in decoder, against transformers."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from lmexp.config import compose
from lmexp.config.setup import meta_model
from lmexp.data import Bytes
from lmexp.errors import UserError
from lmexp.models import Decoder, MoE, export_model, materialise, open_weights, starting_weights
from lmexp.models.hub.model import hugging_face
from lmexp.models.kernels.flex import FLEX_BLOCK, block_mask
from lmexp.store.migration import migrate
from tests.models.helpers import (
    Tensors,
    assert_documents_are_isolated,
    assert_generates_as_without_a_cache,
    decoder,
    load_hf,
    meta_decoder,
    meta_hf,
    token_ids,
    transformers_model,
)

pytestmark = pytest.mark.full

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
TWO_KINDS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 9} | TWO_KINDS
SCALED_GLOBALLY = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
}
QWEN_MOE = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "head_dim": 16}
FAMILIES = [
    ("mistral", {"sliding_window": 4}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    ("llama", {"rope_parameters": YARN}),
    (
        "qwen3",
        {"head_dim": 32, "rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.5, "attention_factor": 1.3}},
    ),
    ("gemma3_text", GEMMA),
    ("gemma3_text", GEMMA | {"rope_parameters": SCALED_GLOBALLY}),
    ("olmo2", {}),
    ("mixtral", {"num_local_experts": 3}),
    ("mixtral", {"num_local_experts": 4, "sliding_window": 5}),
    ("qwen3_moe", QWEN_MOE),
    ("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True}),
    ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
]
each_family = pytest.mark.parametrize(("kind", "options"), FAMILIES)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def exported(model, folder):
    from transformers import AutoModelForCausalLM

    written = export_model(model, Tensors(model.named_parameters()), Bytes(), folder)
    return written.architecture and AutoModelForCausalLM.from_pretrained(folder)


@each_family
def test_it_loads_generates_and_exports_as_transformers_does(tmp_path, kind, options):
    theirs, ours = transformers_model(kind, tmp_path / "in", **options), load_hf(tmp_path / "in")
    assert type(ours) is Decoder and ours.kv_cache_length
    assert_close(ours(token_ids()), theirs(token_ids()).logits)
    assert_documents_are_isolated(ours, lambda ids: theirs(ids).logits, tolerance=2e-5)
    assert_generates_as_without_a_cache(ours, lambda ids: theirs(ids).logits)

    assert type(exported(ours, tmp_path / "out")) is type(theirs)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    assert before.keys() == after.keys() and all(after[name].equal(before[name]) for name in before)


@each_family
def test_the_first_release_ran_it_wrapped(tmp_path, kind, options):
    transformers_model(kind, tmp_path, **options)
    stored = {key: value for key, value in meta_hf(tmp_path).resolved_config.items() if key != "wrapped"}
    migrated = migrate(stored | {"_target_": "lmexp.models.hugging_face"})
    assert not isinstance(hugging_face(**stored, wrapped=migrated["wrapped"]), Decoder)


@pytest.mark.parametrize(("kind", "options"), [("mistral", {"sliding_window": None}), ("qwen2", {}), ("llama", {})])
def test_and_these_as_the_decoder(tmp_path, kind, options):
    config = transformers_model(kind, **options).config.to_dict()
    assert migrate({"_target_": "lmexp.models.hugging_face", "config": config})["wrapped"] is False


GEMMA_OPTIONS = {"activation": "geglu", "branch_norms": "both", "qk_norm": True, "zero_centered_gains": True}
GEMMA_OPTIONS |= {"scale_embeddings": True, "sliding_window": 4, "full_attention_layers": 2, "sliding_rotary_base": 9.0}


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"sliding_window": 4}, "mistral"),
        ({"sliding_window": 4, "full_attention_layers": [0], "qk_norm": True}, "qwen3"),
        ({"rotary_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8}}, "llama"),
        ({"branch_norms": "after", "qk_norm": "all_heads"}, "olmo2"),
        (GEMMA_OPTIONS | {"attention_scale": 0.25, "tie_embeddings": True}, "gemma3_text"),
        ({"mlp": MoE}, "mixtral"),
        ({"mlp": partial(MoE, renormalize=False), "qk_norm": True, "sliding_window": 6}, "qwen3_moe"),
        ({"mlp": partial(MoE, experts=3), "qk_norm": "all_heads"}, "olmoe"),
        ({"mlp": partial(MoE, renormalize=False)}, None),
        ({"mlp": partial(MoE, balance="bias")}, None),
        ({"sliding_window": 4, "full_attention_layers": 2}, None),
        ({"branch_norms": "both", "positions": "learned", "norm": "layer", "activation": "gelu"}, None),
    ],
)
def test_a_decoder_exports_as_the_family_that_computes_it(tmp_path, options, kind):
    ours = decoder(**options)
    theirs = exported(ours, tmp_path)
    assert (theirs and theirs.config.model_type) == kind
    assert_close(theirs(token_ids()).logits if kind else load_hf(tmp_path)(token_ids()), ours(token_ids()))
    again = meta_decoder(**options)
    again = materialise(again, starting_weights(again, 0, open_weights(tmp_path, again)))
    assert again(token_ids()).equal(ours(token_ids()))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "model/mlp=moe model.mlp.experts=3 model.mlp.top_k=2 model.mlp.renormalize=true"),
        ({"mlp": partial(MoE, experts=3, top_k=1)}, "with model.mlp.top_k=2"),
        ({"mlp": partial(MoE, experts=3), "sliding_window": 2}, "with model.sliding_window=null"),
    ],
)
def test_another_routing_or_window_is_refused(tmp_path, options, advice):
    transformers_model("mixtral", tmp_path, num_local_experts=3)
    with pytest.raises(UserError, match=advice):
        open_weights(tmp_path, meta_decoder(kv_heads=2, mlp_width=48, rotary_base=1e6, **options))


def test_a_missing_expert_is_named(tmp_path):
    transformers_model("mixtral", tmp_path, num_local_experts=3)
    tensors, key = load_file(tmp_path / "model.safetensors"), "model.layers.0.block_sparse_moe.experts.1.w1.weight"
    save_file({name: each.clone() for name, each in tensors.items() if name != key}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=key):
        starting_weights(meta_hf(tmp_path), 0)


def test_long_rows_keep_to_their_window(tmp_path):
    theirs, ids = transformers_model("mistral", tmp_path, sliding_window=130), token_ids(1, 700)
    torch.testing.assert_close(load_hf(tmp_path)(ids), theirs(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [1, 2, 127, 128, 129, 130, 255, 256, 257, 400])
def test_flex_attention_gets_exactly_the_tiles_of_a_window(window):
    positions = torch.cat([torch.arange(700), torch.arange(68)])[None]
    query, key = torch.arange(768)[:, None], torch.arange(768)[None]
    visible = (query >= key) & (query - key < window) & ((query < 700) == (key < 700))
    mask, tiles = block_mask(positions, window), visible.view(6, FLEX_BLOCK, 6, FLEX_BLOCK)
    assert mask.mask_mod(0, 0, query, key).equal(visible)
    assert mask.to_dense()[0, 0].bool().equal(tiles.any(dim=3).any(dim=1))
    assert mask.full_kv_num_blocks[0, 0].equal(tiles.all(dim=3).all(dim=1).sum(dim=1).int())


PRESETS = {
    "smollm2_135m": (134_515_008, "LlamaForCausalLM"),
    "llama3_1b": (1_235_814_400, "LlamaForCausalLM"),
    "llama3_8b": (8_030_261_248, "LlamaForCausalLM"),
    "llama3_70b": (70_553_706_496, "LlamaForCausalLM"),
    "qwen3_600m": (596_049_920, "Qwen3ForCausalLM"),
    "qwen3_30b_a3b": (30_532_122_624, "Qwen3MoeForCausalLM"),
    "olmo2_1b": (1_484_916_736, "Olmo2ForCausalLM"),
    "olmo2_7b": (7_298_617_344, "Olmo2ForCausalLM"),
    "gemma3_1b": (999_885_952, "Gemma3ForCausalLM"),
}


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_its_published_size_and_family(name):
    from lmexp.models.hub.configs import transformers_config

    model = meta_model(compose([f"model={name}"]), 1024)
    assert (sum(map(torch.numel, model.parameters())), *transformers_config(model.config)["architectures"]) == PRESETS[
        name
    ]


@pytest.mark.parametrize(
    "change",
    [
        "model.attention_scale=2.0",
        "model.attention_scale=0.3",
        "model.sliding_rotary_base=null model.rotary_scaling={type:linear,factor:2}",
    ],
)
def test_a_gemma_that_transformers_would_compute_otherwise_has_no_family(change):
    from lmexp.models.hub.configs import transformers_config

    assert transformers_config(meta_model(compose(["model=gemma3_1b", *change.split()]), 1024).config) is None
