# Llama 3.2 1B: 1,235,814,400 parameters.
defaults:
  - family/llama@_here_
  - _self_

default_tokenizer:
  name: meta-llama/Llama-3.2-1B
  size: 128256
vocab_size: 128256
width: 2048
layers: 16
heads: 32
kv_heads: 8
mlp_width: 8192
tie_embeddings: true
rotary_base: 500000.0
rotary_scaling:
  type: llama3
  factor: 32.0
  low_freq_factor: 1.0
  high_freq_factor: 4.0
  original_max_position_embeddings: 8192
