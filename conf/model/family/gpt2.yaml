defaults:
  - llama
  - _self_

default_tokenizer:
  name: openai-community/gpt2
  size: 50257
positions: learned
context_length: 1024
norm: layer
activation: gelu
bias: true
tie_embeddings: true
