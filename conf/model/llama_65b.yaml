# Llama 65B: 65,285,660,672 parameters.
defaults:
  - family/llama@_here_
  - _self_

width: 8192
layers: 80
heads: 64
mlp_width: 22016
