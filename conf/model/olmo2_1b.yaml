# OLMo 2 1B: 1,484,916,736 parameters.
defaults:
  - family/llama@_here_
  - _self_

default_tokenizer:
  name: allenai/OLMo-2-0425-1B
  size: 100352
vocab_size: 100352
width: 2048
layers: 16
heads: 16
mlp_width: 8192
rotary_base: 500000.0
norm_eps: 1.0e-6
branch_norms: after
qk_norm: all_heads
