# Qwen3 0.6B: 596,049,920 parameters.
defaults:
  - family/llama@_here_
  - _self_

default_tokenizer:
  name: Qwen/Qwen3-0.6B
  size: 151936
vocab_size: 151936
width: 1024
layers: 28
heads: 16
kv_heads: 8
mlp_width: 3072
head_width: 128
rotary_base: 1000000.0
norm_eps: 1.0e-6
qk_norm: true
tie_embeddings: true
