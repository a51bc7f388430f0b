# OLMo 2 7B: 7,298,617,344 parameters.
defaults:
  - family/llama@_here_
  - _self_

default_tokenizer:
  name: allenai/OLMo-2-1124-7B
  size: 100352
vocab_size: 100352
width: 4096
layers: 32
heads: 32
mlp_width: 11008
rotary_base: 500000.0
norm_eps: 1.0e-6
branch_norms: after
qk_norm: all_heads
