"""Where each of the decoder's tensors lies in other people's checkpoints."""

import re
from typing import NamedTuple

from torch import Tensor

from lmexp.models.base import LanguageModel
from lmexp.models.hub.families import FAMILIES
from lmexp.models.kernels.grouped import GroupedLinear

Format = str
"""A key of `FAMILIES`, "gpt2", "layers" for DeepSpeed's files, or "own"."""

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
    "mlp.router": ("mlp.gate", None, None),
    "mlp.experts.gate": ("mlp.experts.{}.gate_proj", None, None),
    "mlp.experts.up": ("mlp.experts.{}.up_proj", None, None),
    "mlp.experts.down": ("mlp.experts.{}.down_proj", None, None),
    "head.norm": ("model.norm", "transformer.ln_f", "norm"),
    "head.output": ("lm_head", "lm_head", "output"),
}
FUSED_IN_GPT2 = {"attention.q": 0, "attention.k": 1, "attention.v": 2}
# Masks and frequencies, which older code saved although it computes them.
RECOMPUTED = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.position_ids$")


class TensorLocation(NamedTuple):
    key: str
    transposed: bool = False
    third: int | None = None  # of a fused q, k and v
    experts: int = 1  # each of which is stored under `key` with its number

    @property
    def keys(self) -> list[str]:
        return [self.key.replace("{}", str(index)) for index in range(self.experts)]

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        fused = shape if self.third is None else (3 * shape[0], *shape[1:])
        fused = fused if self.experts == 1 else (shape[0] // self.experts, *shape[1:])
        return fused[::-1] if self.transposed else fused

    def extract(self, stored: Tensor) -> Tensor:
        fused = stored.t() if self.transposed else stored
        return (fused if self.third is None else fused.chunk(3)[self.third]).contiguous()


def locate(name: str, form: Format, model: LanguageModel) -> TensorLocation:
    if form == "own":
        return TensorLocation(name)
    owner, _, leaf = name.rpartition(".")
    _, block, module = owner.split(".", 2) if owner.startswith("blocks.") else ("", "", owner)
    llama, gpt2, layer = (f"{theirs or module}.{leaf}" for theirs in MODULES.get(module, [None] * 3))
    if family := FAMILIES.get(form):
        key = f"{family.modules[module]}.{leaf}" if module in family.modules else llama
        experts = stack.matrices if isinstance(stack := model.get_submodule(owner), GroupedLinear) else 1
        return TensorLocation(f"model.layers.{block}.{key}" if block else key, experts=experts)
    if form == "gpt2":
        return (
            TensorLocation(f"transformer.h.{block}.{gpt2}", True, FUSED_IN_GPT2.get(module))
            if block
            else TensorLocation(gpt2)
        )
    number = int(block) + 1 if block else 0 if module.startswith("embedding") else len(model.block_modules()) + 1
    return TensorLocation(f"layer_{number:02}-model_states.pt:{layer}")


def full_key(key: str, form: Format) -> str:
    """A checkpoint saved from the model without its head, as GPT-2's was, has no prefix."""
    prefix = "transformer." if form == "gpt2" else "model."
    return key if key.startswith((prefix, "lm_head.")) else prefix + key
