# A Llama of under a million parameters that reads bytes.
defaults:
  - family/llama@_here_
  - _self_

default_tokenizer:
  name: bytes
  size: null
width: 128
layers: 4
heads: 4
