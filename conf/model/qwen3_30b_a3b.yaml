# Qwen3 30B-A3B, a mixture of 128 experts: 30,532,122,624 parameters.
defaults:
  - family/llama@_here_
  - _self_

default_tokenizer:
  name: Qwen/Qwen3-30B-A3B
  size: 151936
vocab_size: 151936
width: 2048
layers: 48
heads: 32
kv_heads: 4
mlp_width: 768
head_width: 128
rotary_base: 1000000.0
norm_eps: 1.0e-6
qk_norm: true
mlp:
  _target_: lmexp.models.MoE
  experts: 128
  top_k: 8
