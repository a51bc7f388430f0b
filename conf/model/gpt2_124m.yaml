# GPT-2: 124,439,808 parameters.
defaults:
  - family/gpt2@_here_
  - _self_

width: 768
layers: 12
heads: 12
