# Llama 7B: 6,738,415,616 parameters.
defaults:
  - family/llama@_here_
  - _self_

width: 4096
layers: 32
heads: 32
mlp_width: 11008
