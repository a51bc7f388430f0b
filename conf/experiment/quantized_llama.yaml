# @package _global_
# A 470M Llama on streamed C4, with int8 products.
defaults:
  - override /model: llama_470m
  - override /data: c4
  - override /optimizer: adamw
  - override /precision: bf16
  - override /quantize: int8_mixed
  - override /parallel: fsdp
  - override /eval: [hellaswag]

data:
  seq_len: 2048
  streaming: true
optimizer:
  lr: 3.0e-4
  weight_decay: 0.01
train:
  steps: 100000
  batch_size: 4
  compile: true
eval:
  loss:
    every: 1000
  hellaswag:
    every: 1000
checkpoint:
  every: 1000
