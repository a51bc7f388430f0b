# A small Llama: 468,239,360 parameters.
defaults:
  - family/llama@_here_
  - _self_

width: 1024
layers: 24
heads: 16
mlp_width: 4096
