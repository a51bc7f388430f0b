"""The decoder's arithmetic and activation memory, from its shape alone."""

import torch

from lmexp.models.attention import cpu_kernel
from lmexp.models.loss import TILE_LOGITS_ON_CPU, chunk_tokens
from lmexp.models.shape import Shape

FP32_BYTES = 4


def block_weights(shape: Shape) -> int:
    """The entries of a block's matrices."""
    return shape.width * (2 * shape.query_width + 2 * shape.key_width + (2 + shape.gated) * shape.inner_width)


def flops_per_token(shape: Shape, seq_len: int) -> float:
    """PaLM's count, which is the usual one: attention is taken over the whole row, masked half included."""
    weights = shape.layers * block_weights(shape) + shape.width * shape.vocab_size
    return 6.0 * weights + 12.0 * shape.layers * shape.query_width * seq_len


def block_bytes(shape: Shape, rows: int, seq_len: int, element_size: int, device_type: str, mixed: bool) -> int:
    """What one block saves for the backward pass, without compilation."""
    stream_size = FP32_BYTES if mixed else element_size  # of the residual stream, which the norms save
    dtype = torch.float32 if element_size == FP32_BYTES else torch.bfloat16
    attention = 2 * shape.query_width + 2 * shape.key_width
    if device_type == "cpu" and (shape.attention_dropout or cpu_kernel(seq_len, dtype, dropout=0) == "products"):
        attention = 4 * shape.query_width + shape.heads * seq_len * (3 if shape.attention_dropout else 1)
    mlp = {"swiglu": 4, "relu": 1}.get(shape.activation, 2) * shape.inner_width
    per_token = (2 * shape.width + attention + mlp) * element_size
    per_token += 2 * shape.width * stream_size
    if shape.qk_norm:
        per_token += (shape.query_width + shape.key_width) * stream_size
    if shape.dropout:
        per_token += 2 * shape.width * (element_size if device_type == "cpu" else 1)
    return rows * seq_len * per_token + mixed * block_weights(shape) * element_size


def head_bytes(shape: Shape, tokens: int, element_size: int, device_type: str, mixed: bool) -> int:
    """The most that the head and loss hold at once."""
    logits = min(tokens, chunk_tokens(shape.vocab_size, device_type)) * shape.vocab_size
    in_fp32 = min(logits, TILE_LOGITS_ON_CPU) if device_type == "cpu" else logits
    per_feature = (FP32_BYTES if mixed else element_size) + element_size + FP32_BYTES
    per_weight = FP32_BYTES + element_size * (1 + mixed)  # the gradient, a chunk's part of it, a cast copy
    softmax = logits * element_size + in_fp32 * FP32_BYTES * (1 if element_size == FP32_BYTES else 2)
    return softmax + shape.width * (tokens * per_feature + shape.vocab_size * per_weight)
