# SmolLM2: 134,515,008 parameters.
defaults:
  - family/llama@_here_
  - _self_

default_tokenizer:
  name: HuggingFaceTB/SmolLM2-135M
  size: 49152
vocab_size: 49152
width: 576
layers: 30
heads: 9
kv_heads: 3
mlp_width: 1536
rotary_base: 100000.0
tie_embeddings: true
