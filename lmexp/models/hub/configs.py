"""Translate between a `config.json` and the built-in decoder's options, only where they mean the same."""

import dataclasses
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lmexp.errors import UserError
from lmexp.models.decoder.config import MOST_LAYERS, DecoderConfig, is_known_scaling
from lmexp.models.hub.library import load_modeling_code
from lmexp.models.hub.repository import Repository

OWN_TYPE = "lmexp"  # the `model_type` of an export that transformers has no class for
OWN_FORMAT_VERSION = 1

LLAMA_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Our option, and their key.
LLAMA_KEYS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "mlp_width": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "attention_dropout": "attention_dropout",
    "init_std": "initializer_range",
}
GPT2_KEYS = {
    "vocab_size": "vocab_size",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "mlp_width": "n_inner",
    "context_length": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
    "dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
    "init_std": "initializer_range",
}
GPT2_ACTIVATIONS = {"gelu": "gelu_new", "gelu_exact": "gelu", "relu": "relu", "squared_relu": "relu2"}
LAYERS_KEY = re.compile(r"n(um)?_(hidden_)?layers?")
DROPOUT_KEY = re.compile(r"dropout|pdrop")


def parse_config(raw: dict[str, Any], repository: Repository, trust_remote_code: bool = False) -> Any:
    """transformers' config object, which fills in defaults and reads every older spelling."""
    from transformers import CONFIG_MAPPING, AutoConfig

    name, kind = repository.name, raw.get("model_type")
    if not isinstance(kind, str):
        raise UserError(f'The config.json of {name} names no model_type: add one, such as "llama".')
    if raw.get("quantization_config"):
        raise UserError(f"{name} is stored quantized, which cannot be trained: use its float checkpoint.")
    layers = max((value for key, value in raw.items() if LAYERS_KEY.fullmatch(key) and type(value) is int), default=0)
    if layers > MOST_LAYERS:
        raise UserError(f"The config of {name} has {layers:,} layers, and the limit is {MOST_LAYERS:,}.")
    if "auto_map" in raw and trust_remote_code:
        load_modeling_code()  # before the repository's own code does
        return AutoConfig.from_pretrained(name, revision=repository.revision, trust_remote_code=True)
    if "auto_map" in raw and kind not in CONFIG_MAPPING:
        raise UserError(f"{name} needs its own Python code to run: read it, then set model.trust_remote_code=true.")
    if kind not in CONFIG_MAPPING:
        raise UserError(
            f"transformers does not know the model_type of {name}, {kind!r}: correct it, or upgrade transformers."
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(raw))
        try:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # its validators raise many types
            raise UserError(f"transformers refuses the config.json of {name}: {error}") from None


def set_dropout(config: Any, dropout: float) -> None:
    for key, value in config.to_dict().items():
        if DROPOUT_KEY.search(key) and type(value) in (int, float):
            setattr(config, key, dropout)


def decoder_options(config: Any) -> dict[str, Any] | None:
    """The options that make the decoder compute exactly this model, if there are any."""
    if not getattr(config, "is_causal", True):
        return None
    if config.model_type == "gpt2":
        return _gpt2_options(config)
    return _llama_options(config) if config.model_type in LLAMA_CLASSES else None


def _llama_options(config: Any) -> dict[str, Any] | None:
    scaling = {key: value for key, value in config.rope_parameters.items() if key != "rope_theta"}
    scaling["type"] = scaling.pop("rope_type", "default")
    scaled = scaling != {"type": "default"}
    bias = getattr(config, "attention_bias", False)
    if (
        config.hidden_act != "silu"
        or getattr(config, "sliding_window", None) is not None
        or bias != getattr(config, "mlp_bias", False)
        or (bias and config.model_type != "llama")
        or (scaled and not is_known_scaling(scaling))
    ):
        return None
    return {ours: getattr(config, theirs) for ours, theirs in LLAMA_KEYS.items()} | {
        "head_width": getattr(config, "head_dim", None),
        "rotary_base": config.rope_parameters["rope_theta"],
        "rotary_scaling": scaling if scaled else None,
        "qk_norm": config.model_type == "qwen3",
        "bias": "qkv" if config.model_type == "qwen2" else bias,
    }


def _gpt2_options(config: Any) -> dict[str, Any] | None:
    activations = {theirs: ours for ours, theirs in GPT2_ACTIVATIONS.items()} | {"gelu_pytorch_tanh": "gelu"}
    if (
        config.activation_function not in activations
        or not config.scale_attn_weights
        or config.scale_attn_by_inverse_layer_idx
        or config.reorder_and_upcast_attn
        or config.add_cross_attention
        or config.embd_pdrop != config.resid_pdrop
    ):
        return None
    options = {ours: getattr(config, theirs) for ours, theirs in GPT2_KEYS.items()}
    activation = activations[config.activation_function]
    return options | {"positions": "learned", "norm": "layer", "bias": True, "activation": activation}


def transformers_config(decoder: DecoderConfig) -> dict[str, Any] | None:
    """A `config.json` under which transformers computes this decoder, if it has a class for it."""
    if decoder.post_norm or decoder.width % decoder.heads:
        return None
    if (decoder.positions, decoder.norm, decoder.gated) == ("rotary", "rms", True):
        return _llama_config(decoder)
    plain_heads = decoder.width == decoder.query_width == decoder.key_width and not decoder.qk_norm
    if (decoder.positions, decoder.norm, decoder.gated) == ("learned", "layer", False) and plain_heads:
        return {theirs: getattr(decoder, ours) for ours, theirs in GPT2_KEYS.items()} | {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "activation_function": GPT2_ACTIVATIONS[decoder.activation],
            "embd_pdrop": decoder.dropout,
        }
    return None


def _llama_config(decoder: DecoderConfig) -> dict[str, Any] | None:
    if decoder.qk_norm and decoder.bias:
        return None
    kind = "qwen3" if decoder.qk_norm else "qwen2" if decoder.bias == "qkv" else "llama"
    # Rotary settings go under their older keys, which every version of transformers reads.
    config = {theirs: getattr(decoder, ours) for ours, theirs in LLAMA_KEYS.items()} | {
        "model_type": kind,
        "architectures": [LLAMA_CLASSES[kind]],
        "hidden_act": "silu",
        "head_dim": decoder.head_size,
        "attention_bias": decoder.bias is True,
        "mlp_bias": decoder.bias is True,
        "rope_theta": decoder.rotary_base,
    }
    if length := decoder.context_length or decoder.seq_len:
        config["max_position_embeddings"] = length
    if decoder.rotary_scaling:
        config["rope_scaling"] = {
            "rope_type" if key == "type" else key: value for key, value in decoder.rotary_scaling.items()
        }
    return config


def _options_of(decoder: DecoderConfig) -> dict[str, Any]:
    return {field.name: getattr(decoder, field.name) for field in dataclasses.fields(DecoderConfig)}


def own_config(decoder: DecoderConfig | None) -> dict[str, Any]:
    """For a decoder that transformers cannot run or, without `decoder`, for a user's own model."""
    options = decoder and _options_of(decoder)
    return {"model_type": OWN_TYPE, "format_version": OWN_FORMAT_VERSION, "decoder": options}


def own_options(raw: dict[str, Any], name: str) -> dict[str, Any] | None:
    if raw.get("format_version") != OWN_FORMAT_VERSION:
        raise UserError(
            f"{name} has export format {raw.get('format_version')}, and this lmexp reads "
            f"format {OWN_FORMAT_VERSION}: upgrade lmexp."
        )
    if raw.get("decoder") is None:
        return None
    try:
        return _options_of(TypeAdapter(DecoderConfig).validate_python(raw["decoder"]))
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"The config.json of {name} has a bad {fault['loc']}: {fault['msg']}.") from None
