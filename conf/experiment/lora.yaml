# @package _global_
# Chat tuning of a small hub model through a LoRA adapter. Give a file of conversations as data.path.
defaults:
  - override /model: smollm2_135m_instruct
  - override /data: chat
  - override /adapter: lora
  - override /optimizer: adamw
  - override /schedule: linear

train:
  epochs: 1
  batch_size: 4
