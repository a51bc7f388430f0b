# @package _global_
# Tiny Shakespeare by characters: lmexp experiment=shakespeare data.path=tinyshakespeare.txt
defaults:
  - override /model: shakespeare
  - override /tokenizer: chars
  - override /data: text
  - override /optimizer: muon_short

data:
  seq_len: 64
  val_fraction: 0.1
train:
  steps: 200
  batch_size: 16
  clip_norm: null
