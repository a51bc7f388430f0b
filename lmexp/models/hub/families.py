"""The families of transformers that the built-in decoder computes, each as its differences from Llama."""

from dataclasses import dataclass, field
from typing import Any, Literal

# The decoder's options that no config of a Llama can change.
LLAMA_OPTIONS = {
    "activation": "swiglu",
    "branch_norms": "before",
    "qk_norm": False,
    "bias": False,
    "zero_centered_gains": False,
    "scale_embeddings": False,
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
SILU = {"hidden_act": "silu"}


@dataclass(frozen=True)
class Family:
    architecture: str
    options: dict[str, Any] = field(default_factory=dict)  # in place of LLAMA_OPTIONS
    keys: dict[str, str] = field(default_factory=dict)  # in place of LLAMA_KEYS
    # What a config must have for the decoder to compute it.
    requires: dict[str, Any] = field(default_factory=lambda: SILU | {"attention_bias": False})
    modules: dict[str, str] = field(default_factory=dict)  # their names, where they are not Llama's
    windows: Literal["none", "every layer", "by layer"] = "none"
    window_switch: str | None = None  # the key that turns its window on
    bias_keys: tuple[str, ...] = ()  # which together give every projection a bias
    score_key: str | None = None  # by whose square root the scores are divided
    sliding_base_key: str | None = None  # the rotary base of the layers with a window
    moe_keys: dict[str, str] = field(default_factory=dict)  # of `model.mlp`; without its key, `renormalize` is on


NORMS_AFTER = {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
MOE_KEYS = {"experts": "num_experts", "top_k": "num_experts_per_tok", "renormalize": "norm_topk_prob"}

# An export takes the first that fits.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", requires=SILU, bias_keys=("attention_bias", "mlp_bias")),
    "mistral": Family("MistralForCausalLM", windows="every layer"),
    "qwen2": Family("Qwen2ForCausalLM", {"bias": "qkv"}, windows="by layer", window_switch="use_sliding_window"),
    "qwen3": Family("Qwen3ForCausalLM", {"qk_norm": True}, windows="by layer", window_switch="use_sliding_window"),
    "olmo2": Family("Olmo2ForCausalLM", {"branch_norms": "after", "qk_norm": "all_heads"}, modules=NORMS_AFTER),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {
            "activation": "geglu",
            "branch_norms": "both",
            "qk_norm": True,
            "zero_centered_gains": True,
            "scale_embeddings": True,
        },
        requires={
            "hidden_activation": "gelu_pytorch_tanh",
            "attention_bias": False,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "use_bidirectional_attention": False,
        },
        modules=NORMS_AFTER | {"mlp_norm": "pre_feedforward_layernorm"},
        windows="by layer",
        score_key="query_pre_attn_scalar",
        sliding_base_key="rope_local_base_freq",
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        requires=SILU | {"router_jitter_noise": 0.0},
        modules={
            "mlp.router": "block_sparse_moe.gate",
            "mlp.experts.gate": "block_sparse_moe.experts.{}.w1",
            "mlp.experts.up": "block_sparse_moe.experts.{}.w3",
            "mlp.experts.down": "block_sparse_moe.experts.{}.w2",
        },
        windows="every layer",
        moe_keys={"experts": "num_local_experts", "top_k": "num_experts_per_tok"},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        {"qk_norm": True},
        keys={"mlp_width": "moe_intermediate_size"},
        requires=SILU | {"attention_bias": False, "decoder_sparse_step": 1, "mlp_only_layers": []},
        windows="every layer",
        window_switch="use_sliding_window",
        moe_keys=MOE_KEYS,
    ),
    "olmoe": Family(
        "OlmoeForCausalLM",
        {"qk_norm": "all_heads"},
        requires=SILU | {"attention_bias": False, "clip_qkv": None},
        moe_keys=MOE_KEYS,
    ),
}
