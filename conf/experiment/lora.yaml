# @package _global_
# Chat tuning of a small hub model through a LoRA adapter. Give a file of conversations as data.path.
defaults:
  - override /model: smollm2_135m_instruct
  - override /data: chat
  - override /adapter: lora
  - override /optimizer: adamw
  - override /schedule: linear

data:
  seq_len: 512
optimizer:
  lr: 2.0e-4
  weight_decay: 0.0
train:
  epochs: 1
  batch_size: 4
