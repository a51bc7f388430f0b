# @package _global_
# GRPO through a LoRA adapter. Give records with a prompt and an answer as data.path, or a reward of your own.
defaults:
  - override /model: smollm2_135m_instruct
  - override /data: prompts
  - override /objective: grpo
  - override /adapter: lora
  - override /optimizer: adamw
  - override /schedule: constant

data:
  chat: true
objective:
  max_new_tokens: 128
train:
  steps: 100
  batch_size: 4
