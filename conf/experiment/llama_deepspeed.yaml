# @package _global_
# Llama 7B in a DeepSpeed pipeline. Give init_from, and as data.path a save_to_disk folder of token rows.
defaults:
  - override /model: llama_7b
  - override /data: tokens
  - override /optimizer: adamw
  - override /precision: fp16_mixed
  - override /parallel: deepspeed_pipeline

init_from: ???
optimizer:
  lr: 1.0e-4
  weight_decay: 0.0
parallel:
  stages: 2
  zero_stage: 1
train:
  epochs: 1
  batch_size: 4
