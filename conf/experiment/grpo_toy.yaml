# @package _global_
# Reinforcement learning from random weights, offline and in seconds: the reply to "37=" is the larger digit.
defaults:
  - override /model: toy
  - override /data: larger_digit
  - override /objective: grpo
  - override /optimizer: adamw
  - override /schedule: constant
  - override /precision: fp32

objective:
  max_new_tokens: 1
optimizer:
  lr: 1.0e-3
train:
  steps: 200
  batch_size: 16
run:
  sample_tokens: 0
