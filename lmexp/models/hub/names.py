"""Where each of the decoder's tensors lies in other people's checkpoints."""

import re
from typing import Literal, NamedTuple

from torch import Tensor

Format = Literal["llama", "gpt2", "layers", "own"]

# Our module, then theirs in a Llama, in a GPT-2 and in a DeepSpeed layer file.
MODULES = {
    "embedding.tokens": ("model.embed_tokens", "transformer.wte", "tok_embeddings"),
    "embedding.positions": (None, "transformer.wpe", None),
    "attention_norm": ("input_layernorm", "ln_1", "attention_norm"),
    "attention.q": ("self_attn.q_proj", "attn.c_attn", "attention.wq"),
    "attention.k": ("self_attn.k_proj", "attn.c_attn", "attention.wk"),
    "attention.v": ("self_attn.v_proj", "attn.c_attn", "attention.wv"),
    "attention.q_norm": ("self_attn.q_norm", None, None),
    "attention.k_norm": ("self_attn.k_norm", None, None),
    "attention.out": ("self_attn.o_proj", "attn.c_proj", "attention.wo"),
    "mlp_norm": ("post_attention_layernorm", "ln_2", "ffn_norm"),
    "mlp.gate": ("mlp.gate_proj", None, "feed_forward.w1"),
    "mlp.up": ("mlp.up_proj", "mlp.c_fc", "feed_forward.w3"),
    "mlp.down": ("mlp.down_proj", "mlp.c_proj", "feed_forward.w2"),
    "head.norm": ("model.norm", "transformer.ln_f", "norm"),
    "head.output": ("lm_head", "lm_head", "output"),
}
FUSED_IN_GPT2 = {"attention.q": 0, "attention.k": 1, "attention.v": 2}
BASE_PREFIXES = {"llama": "model.", "gpt2": "transformer."}
# Masks and frequencies, which older code saved although it computes them.
RECOMPUTED = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.position_ids$")


class TensorLocation(NamedTuple):
    key: str
    transposed: bool = False
    third: int | None = None  # of a fused q, k and v

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        fused = shape if self.third is None else (3 * shape[0], *shape[1:])
        return fused[::-1] if self.transposed else fused

    def extract(self, stored: Tensor) -> Tensor:
        fused = stored.t() if self.transposed else stored
        return (fused if self.third is None else fused.chunk(3)[self.third]).contiguous()


def locate(name: str, form: Format, layers: int) -> TensorLocation:
    if form == "own":
        return TensorLocation(name)
    owner, _, leaf = name.rpartition(".")
    _, block, module = owner.split(".", 2) if owner.startswith("blocks.") else ("", "", owner)
    llama, gpt2, layer = (f"{theirs or module}.{leaf}" for theirs in MODULES[module])
    if form == "llama":
        return TensorLocation(f"model.layers.{block}.{llama}" if block else llama)
    if form == "gpt2":
        return (
            TensorLocation(f"transformer.h.{block}.{gpt2}", True, FUSED_IN_GPT2.get(module))
            if block
            else TensorLocation(gpt2)
        )
    number = int(block) + 1 if block else 0 if module.startswith("embedding") else layers + 1
    return TensorLocation(f"layer_{number:02}-model_states.pt:{layer}")


def full_key(key: str, form: Format) -> str:
    """A checkpoint saved from the model without its head, as GPT-2's was, has no prefix."""
    prefix = BASE_PREFIXES.get(form, "")
    return key if key.startswith((prefix, "lm_head.")) else prefix + key
