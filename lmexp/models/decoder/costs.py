"""The decoder's arithmetic and activation memory, from its config alone."""

import torch

from lmexp.models.decoder.config import DecoderConfig
from lmexp.models.kernels.attention import cpu_kernel
from lmexp.models.kernels.loss import TILE_LOGITS_ON_CPU, chunk_tokens

FP32_BYTES = 4


def block_weights(config: DecoderConfig) -> int:
    """The entries of a block's matrices."""
    return config.width * (2 * config.query_width + 2 * config.key_width + (2 + config.gated) * config.inner_width)


def flops_per_token(config: DecoderConfig, seq_len: int) -> float:
    """PaLM's count, which is the usual one: attention is taken over the whole row, masked half included."""
    weights = config.layers * block_weights(config) + config.width * config.vocab_size
    return 6.0 * weights + 12.0 * config.layers * config.query_width * seq_len


def block_bytes(
    config: DecoderConfig, rows: int, seq_len: int, element_size: int, device_type: str, mixed: bool
) -> int:
    """What one block saves for the backward pass, without compilation."""
    stream_size = FP32_BYTES if mixed else element_size  # of the residual stream, which the norms save
    dtype = torch.float32 if element_size == FP32_BYTES else torch.bfloat16
    attention = 2 * config.query_width + 2 * config.key_width
    if device_type == "cpu" and (config.attention_dropout or cpu_kernel(seq_len, dtype, dropout=0) == "matmul"):
        attention = 4 * config.query_width + config.heads * seq_len * (3 if config.attention_dropout else 1)
    mlp = {"swiglu": 4, "relu": 1}.get(config.activation, 2) * config.inner_width
    per_token = (2 * config.width + attention + mlp) * element_size
    per_token += 2 * config.width * stream_size
    if config.qk_norm:
        per_token += (config.query_width + config.key_width) * stream_size
    if config.dropout:
        per_token += 2 * config.width * (element_size if device_type == "cpu" else 1)
    return rows * seq_len * per_token + mixed * block_weights(config) * element_size


def head_bytes(config: DecoderConfig, tokens: int, element_size: int, device_type: str, mixed: bool) -> int:
    """The most that the head and loss hold at once."""
    logits = min(tokens, chunk_tokens(config.vocab_size, device_type)) * config.vocab_size
    in_fp32 = min(logits, TILE_LOGITS_ON_CPU) if device_type == "cpu" else logits
    per_feature = (FP32_BYTES if mixed else element_size) + element_size + FP32_BYTES
    per_weight = FP32_BYTES + element_size * (1 + mixed)  # the gradient, a chunk's part of it, a cast copy
    softmax = logits * element_size + in_fp32 * FP32_BYTES * (1 if element_size == FP32_BYTES else 2)
    return softmax + config.width * (tokens * per_feature + config.vocab_size * per_weight)
