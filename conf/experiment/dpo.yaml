# @package _global_
# DPO through a LoRA adapter. Give a file of pairs as data.path. With adapter=none, lower optimizer.lr to 1e-6.
defaults:
  - override /model: smollm2_135m_instruct
  - override /data: preference
  - override /objective: dpo
  - override /adapter: lora
  - override /optimizer: adamw
  - override /schedule: linear

data:
  seq_len: 512
optimizer:
  lr: 5.0e-5
  weight_decay: 0.0
train:
  epochs: 1
  batch_size: 4
run:
  metric: val/preference_loss
