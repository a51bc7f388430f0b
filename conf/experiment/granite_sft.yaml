# @package _global_
# Chat tuning of Granite 7B on Gaudi. Give a file of `messages` rows as data.path.
defaults:
  - override /model: granite_7b_lab
  - override /data: chat
  - override /optimizer: sgd
  - override /schedule: cosine
  - override /precision: bf16
  - override /parallel: fsdp
  - override /hw: gaudi

data:
  template: instructlab
  seq_len: 512
  pack: false
  overlong: drop
optimizer:
  lr: 1.0e-4
schedule:
  warmup_steps: 20
parallel:
  offload: true
train:
  epochs: 1
  batch_size: 16
  clip_norm: 1.0
  activation_checkpointing: true
