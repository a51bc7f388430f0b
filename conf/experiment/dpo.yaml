# @package _global_
# DPO through a LoRA adapter. Give a file of pairs as data.path.
defaults:
  - override /model: smollm2_135m_instruct
  - override /data: preference
  - override /objective: dpo
  - override /adapter: lora
  - override /optimizer: adamw
  - override /schedule: linear

train:
  epochs: 1
  batch_size: 4
