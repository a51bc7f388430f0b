"""Models to adapt, and ways to read what an adapter does to them."""

import json

import lmexp as api
from lmexp.commands import export as export_command
from tests.models.helpers import SMALL_CONFIG, SMALL_LLAMA, roughen, token_ids
from tests.tuning.support import saved_model

IDS = token_ids()
LORA = ["adapter=lora", "adapter.rank=4", "adapter.alpha=6"]
HEADS = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
TEXT_MODELS = {
    "mamba": {"state_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"], "head_dim": 8, "ssm_state_size": 4, "chunk_size": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1},
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
WITH_VISION = {  # the options of the language model, and of the tower
    "gemma4": (
        {"head_dim": 8, "global_head_dim": 8, "vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 8},
        {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 8},
    ),
    "qwen3_5": (
        {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], **HEADS},
        {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4},
    ),
}


def saved_family(folder, kind):
    """The model in the class that its checkpoint names."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    model = saved_model(folder, kind if kind in TEXT_MODELS else "llama", **TEXT_MODELS.get(kind, {}))
    if kind in WITH_VISION:
        text, vision = WITH_VISION[kind]
        text, vision = (
            SMALL_CONFIG | SMALL_LLAMA | {"pad_token_id": 0} | text,
            {"hidden_size": 16, "intermediate_size": 16} | vision,
        )
        config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
        model = roughen(AutoModelForImageTextToText.from_config(config))
        model.save_pretrained(folder)
    return model


def export(*arguments):
    export_command.main([str(each) for each in arguments])


def edit_config(folder, **fields):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def logits_of(model, *overrides):
    return api.load(model, *overrides)[0](IDS)
