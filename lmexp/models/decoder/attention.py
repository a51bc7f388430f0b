"""The decoder's attention layer, with GQA, QK-norm, RoPE and a KV cache."""

import torch
from torch import Tensor, nn

from lmexp.models.base import compute_dtype
from lmexp.models.decoder.config import DecoderConfig
from lmexp.models.kernels.attention import AttentionContext, attend
from lmexp.models.kernels.fused import ApplyRoPE, RMSNorm


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.dropout = config.attention_dropout
        self.q = nn.Linear(config.width, config.query_width, bias=bool(config.bias))
        self.k = nn.Linear(config.width, config.key_width, bias=bool(config.bias))
        self.v = nn.Linear(config.width, config.key_width, bias=bool(config.bias))
        self.q_norm = RMSNorm(config.head_size, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_size, config.norm_eps) if config.qk_norm else None
        self.out = nn.Linear(config.query_width, config.width, bias=config.bias is True)

    def forward(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        inputs = hidden.to(compute_dtype(hidden))  # once, where autocast would cast and store it three times
        # The head count comes from the output, since tensor parallelism leaves a rank only some heads.
        q, k, v = (
            layer(inputs).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q.to(hidden.dtype)).to(v.dtype), self.k_norm(k.to(hidden.dtype)).to(v.dtype)
        if context.rope is not None:
            q, k = ApplyRoPE.apply(q, *context.rope), ApplyRoPE.apply(k, *context.rope)
        if context.kv_cache is not None:
            past_k, past_v = context.kv_cache.get(self, (k[:, :, :0], v[:, :, :0]))
            k, v = context.kv_cache[self] = torch.cat([past_k, k], dim=2), torch.cat([past_v, v], dim=2)
        mixed = attend(q, k, v, context, self.dropout if self.training else 0.0)
        return self.out(mixed.transpose(1, 2).flatten(2))
