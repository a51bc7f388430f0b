# GPT-2 with a head of its own.
defaults:
  - gpt2_124m
  - _self_

tie_embeddings: false
