"""The decoder's pieces: embedding, block and head."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmexp.models.base import compute_dtype
from lmexp.models.decoder.attention import Attention
from lmexp.models.decoder.config import DecoderConfig
from lmexp.models.decoder.positions import sinusoids
from lmexp.models.kernels.attention import AttentionContext
from lmexp.models.kernels.fused import RMSNorm, squared_relu
from lmexp.models.kernels.loss import LMHead, chunked_loss

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_exact": functional.gelu,
    "relu": functional.relu,
    "squared_relu": squared_relu,
}


def make_norm(config: DecoderConfig) -> nn.Module:
    if config.norm == "rms":
        return RMSNorm(config.width, config.norm_eps)
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias is True)


class Embedding(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.encoding = config.positions
        if config.positions == "learned":
            self.positions = nn.Embedding(config.context_length or 0, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, input_ids: Tensor, positions: Tensor | None) -> Tensor:
        hidden = self.tokens(input_ids)
        if positions is None:
            positions = torch.arange(input_ids.size(1), device=input_ids.device)
        if self.encoding == "learned":
            hidden = hidden + self.positions(positions)
        elif self.encoding == "sinusoidal":
            width = hidden.size(-1)  # scaled as in the original Transformer, or the waves drown the tokens
            hidden = hidden * width**0.5 + sinusoids(positions, width).to(hidden.dtype)
        return self.dropout(hidden)


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        inner, bias = config.inner_width, config.bias is True
        self.activation = ACTIVATIONS[config.activation]
        self.gate = nn.Linear(config.width, inner, bias=bias) if config.gated else None
        self.up = nn.Linear(config.width, inner, bias=bias)
        self.down = nn.Linear(inner, config.width, bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        inputs = hidden.to(compute_dtype(hidden))
        if self.gate is None:
            return self.down(self.activation(self.up(inputs)))
        return self.down(self.activation(self.gate(inputs)) * self.up(inputs))


class Block(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.post_norm = config.post_norm
        self.attention_norm = make_norm(config)
        self.attention = Attention(config)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        if self.post_norm:
            hidden = self.attention_norm(hidden + self.dropout(self.attention(hidden, context)))
            return self.mlp_norm(hidden + self.dropout(self.mlp(hidden)))
        hidden = hidden + self.dropout(self.attention(self.attention_norm(hidden), context))
        return hidden + self.dropout(self.mlp(self.mlp_norm(hidden)))


class Head(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.vocab_size = config.vocab_size
        self.norm = nn.Identity() if config.post_norm else make_norm(config)
        self.output: nn.Module = LMHead(config.width, config.vocab_size)

    def forward(self, hidden: Tensor, targets: Tensor | None = None, per_row: bool = False) -> Tensor:
        hidden = self.norm(hidden)
        if targets is None:
            return self.output(hidden)
        if isinstance(self.output, LMHead):
            return self.output(hidden, targets, per_row)
        return chunked_loss(self.output, self.vocab_size, hidden, targets, per_row)  # a quantized layer
