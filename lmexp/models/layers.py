"""The decoder's pieces: embedding, block and head."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmexp.models.attention import Attention, Context
from lmexp.models.base import compute_dtype
from lmexp.models.kernels import RMSNorm, squared_relu
from lmexp.models.loss import Output, chunked_loss
from lmexp.models.positions import sinusoids
from lmexp.models.shape import Shape

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_exact": functional.gelu,
    "relu": functional.relu,
    "squared_relu": squared_relu,
}


def make_norm(shape: Shape) -> nn.Module:
    if shape.norm == "rms":
        return RMSNorm(shape.width, shape.norm_eps)
    return nn.LayerNorm(shape.width, shape.norm_eps, bias=shape.bias is True)


class Embedding(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab_size, shape.width)
        self.encoding = shape.positions
        if shape.positions == "learned":
            self.positions = nn.Embedding(shape.context_length or 0, shape.width)
        self.dropout = nn.Dropout(shape.dropout)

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


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        inner, bias = shape.inner_width, shape.bias is True
        self.activation = ACTIVATIONS[shape.activation]
        self.gate = nn.Linear(shape.width, inner, bias=bias) if shape.gated else None
        self.up = nn.Linear(shape.width, inner, bias=bias)
        self.down = nn.Linear(inner, shape.width, bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        inputs = hidden.to(compute_dtype(hidden))
        if self.gate is None:
            return self.down(self.activation(self.up(inputs)))
        return self.down(self.activation(self.gate(inputs)) * self.up(inputs))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.post_norm = shape.post_norm
        self.attention_norm = make_norm(shape)
        self.attention = Attention(shape)
        self.mlp_norm = make_norm(shape)
        self.mlp = Mlp(shape)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        if self.post_norm:
            hidden = self.attention_norm(hidden + self.dropout(self.attention(hidden, context)))
            return self.mlp_norm(hidden + self.dropout(self.mlp(hidden)))
        hidden = hidden + self.dropout(self.attention(self.attention_norm(hidden), context))
        return hidden + self.dropout(self.mlp(self.mlp_norm(hidden)))


class Head(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.vocab_size = shape.vocab_size
        self.norm = nn.Identity() if shape.post_norm else make_norm(shape)
        self.output: nn.Module = Output(shape.width, shape.vocab_size)

    def forward(self, hidden: Tensor, targets: Tensor | None = None, per_row: bool = False) -> Tensor:
        hidden = self.norm(hidden)
        if targets is None:
            return self.output(hidden)
        if isinstance(self.output, Output):
            return self.output(hidden, targets, per_row)
        return chunked_loss(self.output, self.vocab_size, hidden, targets, per_row)  # a quantized layer
