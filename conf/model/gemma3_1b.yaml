# Gemma 3 1B: 999,885,952 parameters.
defaults:
  - family/llama@_here_
  - _self_

default_tokenizer:
  name: google/gemma-3-1b-pt
  size: 262144
vocab_size: 262144
width: 1152
layers: 26
heads: 4
kv_heads: 1
head_width: 256
mlp_width: 6912
rotary_base: 1000000.0
sliding_window: 512
full_attention_layers: 6
sliding_rotary_base: 10000.0
norm_eps: 1.0e-6
branch_norms: both
qk_norm: true
zero_centered_gains: true
activation: geglu
tie_embeddings: true
scale_embeddings: true
