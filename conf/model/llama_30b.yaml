# Llama 30B: 32,528,943,616 parameters.
defaults:
  - family/llama@_here_
  - _self_

width: 6656
layers: 60
heads: 52
mlp_width: 17920
