"""The options of the built-in decoder: what a `model` node lists."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from lmexp.errors import UserError
from lmexp.models.base import INIT_STD

Probability = Annotated[float, Field(ge=0, lt=1)]

# Each is several times the most that any model has.
MOST_LAYERS = 2**11
Layers = Annotated[int, Field(gt=0, le=MOST_LAYERS)]
Heads = Annotated[int, Field(gt=0, le=2**12)]
Width = Annotated[int, Field(gt=0, le=2**17)]
InnerWidth = Annotated[int, Field(gt=0, le=2**20)]
Count = Annotated[int, Field(gt=0, le=2**25)]

ROPE_SCALINGS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


@dataclass(kw_only=True, eq=False, repr=False)
class DecoderConfig:
    """The defaults are Llama's. A size left at None is derived from the others."""

    vocab_size: Count
    width: Width
    layers: Layers
    heads: Heads
    kv_heads: Heads | None = None
    head_width: Width | None = None
    mlp_width: InnerWidth | None = None
    positions: Literal["rotary", "learned", "sinusoidal"] = "rotary"
    context_length: Count | None = None
    rotary_base: PositiveFloat = 10000.0
    rotary_scaling: dict[str, str | PositiveFloat] | None = None
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: PositiveFloat = 1e-5
    post_norm: bool = False
    qk_norm: bool = False
    activation: Literal["swiglu", "gelu", "gelu_exact", "relu", "squared_relu"] = "swiglu"
    bias: bool | Literal["qkv"] = False
    tie_embeddings: bool = False
    dropout: Probability = 0.0
    attention_dropout: Probability = 0.0
    init_std: PositiveFloat = INIT_STD
    zero_init_outputs: bool = False
    seq_len: PositiveInt | None = None

    def __post_init__(self) -> None:
        self.kv_heads = self.kv_heads or self.heads
        self.mlp_width = self.inner_width
        if self.positions == "learned":
            self.context_length = self.context_length or self.seq_len
        self._check_heads()
        self._check_positions()

    @property
    def gated(self) -> bool:
        return self.activation == "swiglu"

    @property
    def inner_width(self) -> int:
        # Gating adds a third matrix, so 8/3 of the width keeps the parameter count of 4 times.
        return self.mlp_width or (64 * math.ceil(8 * self.width / (3 * 64)) if self.gated else 4 * self.width)

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return (self.kv_heads or self.heads) * self.head_size

    def _check_heads(self) -> None:
        if self.head_width is None and self.width % self.heads:
            raise UserError(
                f"model.heads={self.heads} does not divide model.width={self.width}: use one of {divisors(self.width)}."
            )
        if self.kv_heads not in divisors(self.heads):
            raise UserError(
                f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}: "
                f"use one of {divisors(self.heads)}."
            )

    def _check_positions(self) -> None:
        if self.positions == "rotary" and self.head_size % 2:
            raise UserError(
                f"Rotary positions need an even width per head, and it is {self.head_size}: "
                "change model.width, model.heads or model.head_width."
            )
        if self.positions == "learned" and self.context_length is None:
            raise UserError("Learned positions need a length: set model.context_length.")
        check_length(self.context_length, self.seq_len)
        if self.rotary_scaling is not None and not is_known_scaling(self.rotary_scaling):
            forms = " or ".join(f"type {kind} with {sorted(keys)}" for kind, keys in ROPE_SCALINGS.items())
            raise UserError(f"model.rotary_scaling={self.rotary_scaling} is not understood: give {forms}.")


def check_length(context_length: int | None, seq_len: int | None) -> None:
    if context_length and seq_len and seq_len > context_length:
        raise UserError(
            f"data.seq_len={seq_len} is longer than the model's context length: "
            f"use data.seq_len={context_length} or less."
        )


def is_known_scaling(scaling: dict) -> bool:
    numbers = {key for key, value in scaling.items() if isinstance(value, int | float)}
    return numbers == scaling.keys() - {"type"} == ROPE_SCALINGS.get(scaling.get("type", ""))


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
