# @package _global_
# A character model of Tiny Shakespeare. Give the text as data.path.
defaults:
  - override /model: shakespeare_bigrams
  - override /tokenizer: chars
  - override /data: text
  - override /optimizer: muon_short
  - override /schedule: wsd_short

optimizer:
  lr: 0.07
  adamw:
    betas: [0.7, 0.95]
data:
  seq_len: 64
  val_fraction: 0.1
train:
  steps: 70
  batch_size: 40
  clip_norm: null
