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
  dir: /tmp/runs/own/run
  name: mine-840
  metric: val/loss
  sample_tokens: 0
  import_paths:
  - /tmp/runs/own
model:
  _target_: parts.model
  width: 8
  vocab_size: 23
  kv_heads: 2
  mlp_width: 8
  context_length: null
tokenizer:
  _target_: lmexp.data.Chars
  alphabet: ' .Iabdefhiklmnorstuvwy'
data:
  _target_: lmexp.data.Text
  path: /tmp/runs/tides.jsonl
  val_path: null
  val_fraction: 0.05
  column: text
  seq_len: 16
  isolate_documents: false
  parse_special_tokens: false
  subset: null
  revision: null
  split: train
  val_split: null
  streaming: false
  shards: 16
  shuffle_buffer: 1000
  val_documents: 1000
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
