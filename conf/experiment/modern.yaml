# @package _global_
# The strongest recipe that we know. model.layers is its one dial, and 12 is GPT-2's size.
# See docs/guides/pretraining.md.
defaults:
  - override /model: modern
  - override /tokenizer: bpe
  - override /optimizer: muon
  - override /schedule: wsd

let:
  length: ${calc:'16 * 12 * model.width ** 2 * model.layers'} # 16 tokens for each entry of the blocks' matrices
  planned: ${calc:'(train.tokens or let.length) / 1.36e9'} # against the length of 12 layers
  planned_batch: ${calc:'2 ** 19 * min(let.planned ** 0.383, let.planned ** 0.65)'}
  row: ${calc:'2 ** min(11, max(7, round(log2(model.width ** 2 / 128))))'}
  # From here on, as you have set them.
  batch: ${calc:'train.batch_size * (data.seq_len or let.row)'}
  tokens: ${calc:'(train.steps or 0) * let.batch or train.tokens or let.length'}
  rate: ${calc:'min(2, sqrt(let.batch / 2 ** 19 / min(1, let.tokens / 1.36e9) ** 0.65))'}

tokenizer:
  size: ${calc:'2 ** min(15, max(10, round(log2(model.width ** 2 / 8))))'}
data:
  seq_len: ${calc:'let.row'}
train:
  tokens: ${let.length}
  batch_size: ${calc:'2 ** max(3, round(log2(let.planned_batch / (data.seq_len or let.row))))'}
  clip_norm: null
optimizer:
  lr: ${calc:'round(0.03 * let.rate, 5)'}
  momentum: 0.9
  weight_decay: ${calc:'round(min(0.1, 240 * let.batch / let.tokens / let.rate), 5)'} # rate x decay x steps is about 7
  cautious_decay: true
  adamw:
    lr: ${calc:'round(0.008 * let.rate * sqrt(768 / model.width), 6)'}
    betas: [0.8, 0.98]
    eps: 1.0e-10
schedule:
  warmup_fraction: 0.03
  decay_fraction: 0.65
  floor: 0.05
