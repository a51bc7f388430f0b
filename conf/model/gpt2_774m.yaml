# GPT-2 Large: 774,030,080 parameters.
defaults:
  - family/gpt2@_here_
  - _self_

width: 1280
layers: 36
heads: 20
