# The decoder of the original Transformer.
defaults:
  - family/gpt2@_here_
  - _self_

width: 512
layers: 6
heads: 8
positions: sinusoidal
context_length: null
post_norm: true
activation: relu
tie_embeddings: false
