# Llama 13B: 13,015,864,320 parameters.
defaults:
  - family/llama@_here_
  - _self_

width: 5120
layers: 40
heads: 40
mlp_width: 13824
