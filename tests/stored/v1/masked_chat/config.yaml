seed: 0
init_from: null
fork_from: null
train:
  steps: 4
  epochs: null
  tokens: null
  batch_size: 4
  micro_batch_size: null
  clip_norm: 1.0
  decay_norms_and_biases: false
  max_skipped_steps: 5
  stop_at: 2
  log_every: 1
  compile: false
  activation_checkpointing: false
  deterministic: false
sync:
  replicas: 1
logger: {}
checkpoint:
  every: 500
  every_minutes: null
  keep: 2
  keep_every: null
profile:
  enabled: false
  wait: 2
  warmup: 1
  active: 3
  shapes: false
  memory: false
  stacks: false
run:
  dir: /tmp/runs/masked_chat
  name: tiny-4.95k
  metric: val/loss
  sample_tokens: 0
  import_paths: []
model:
  _target_: lmexp.models.Decoder
  default_tokenizer:
    name: bytes
    size: null
  vocab_size: 259
  width: 8
  layers: 2
  heads: 2
  kv_heads: 1
  head_width: null
  mlp_width: 8
  positions: rotary
  context_length: null
  rotary_base: 10000.0
  rotary_scaling: null
  norm: rms
  norm_eps: 1.0e-05
  post_norm: false
  qk_norm: false
  activation: swiglu
  bias: false
  tie_embeddings: false
  dropout: 0.0
  attention_dropout: 0.0
  init_std: 0.02
  zero_init_outputs: false
tokenizer:
  _target_: lmexp.data.Bytes
data:
  _target_: lmexp.data.Chat
  path: /tmp/runs/masked.jsonl
  val_path: null
  val_fraction: 0.05
  template: auto
  special_tokens: null
  seq_len: 128
  pack: true
  isolate_documents: true
  overlong: drop
  subset: null
  revision: null
  split: train
  val_split: null
optimizer:
  _target_: lmexp.optim.SGD
  lr: 0.1
  momentum: 0.0
  nesterov: false
  weight_decay: 0.0
schedule:
  _target_: lmexp.optim.WarmupStableDecay
  warmup_steps: null
  warmup_fraction: null
  decay_fraction: 0.4
  decay: linear
  floor: 0.0
precision: fp32
quantize: null
parallel:
  _target_: lmexp.parallel.Mesh
  data_parallel: auto
  zero_stage: 0
  replicate: 1
  stages: 1
  schedule: 1f1b
  tp: 1
  offload: false
  param_dtype: null
  reduce_dtype: null
hw:
  _target_: lmexp.hardware.Cpu
  devices: null
  device_ids: null
  backend: null
  nodes: 1
  node_rank: 0
  master_addr: null
  master_port: 29500
  launcher: torchrun
  timeout_minutes: 60.0
  threads: 1
  peak_flops: null
eval:
  loss:
    _target_: lmexp.evals.Loss
    every: 500
    limit: 4
