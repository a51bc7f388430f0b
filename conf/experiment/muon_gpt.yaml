# @package _global_
# GPT-2 with Muon on streamed FineWeb.
defaults:
  - override /model: gpt2_124m_untied_dropout
  - override /data: fineweb
  - override /optimizer: muon
  - override /schedule: cosine
  - override /precision: bf16_mixed
  - override /parallel: ddp

data:
  seq_len: 1024
  streaming: true
  isolate_documents: true
optimizer:
  lr: 0.02
  adamw:
    lr: 3.0e-4
schedule:
  warmup_fraction: 0.03
train:
  steps: 17000
  batch_size: 128
  micro_batch_size: 8
  compile: true
