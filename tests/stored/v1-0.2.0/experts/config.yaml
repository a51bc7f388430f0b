seed: 0
init_from: null
init_weights: model
fork_from: null
train:
  steps: 400
  epochs: null
  tokens: null
  batch_size: 4
  batch_ramp: []
  micro_batch_size: null
  clip_norm: 1.0
  decay_norms_and_biases: false
  param_groups: []
  freeze: []
  ema_decay: 0.5
  skip_spikes: null
  skip_steps: []
  max_skipped_steps: 5
  stop_at: 2
  log_every: 1
  compile: null
  activation_checkpointing: false
  deterministic: false
sync:
  replicas: 1
logger: {}
monitor: {}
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
  dir: /tmp/runs/experts
  name: tiny-984
  metric: val/loss
  sample_tokens: 0
  import_paths: []
  model_overrides:
  - heads
  - kv_heads
  - layers
  - mlp
  - mlp.experts
  - mlp.top_k
  - mlp_width
  - width
model:
  _target_: lmexp.models.Decoder
  default_tokenizer:
    name: bytes
    size: null
  vocab_size: 23
  width: 8
  layers: 1
  heads: 2
  kv_heads: 1
  head_width: null
  mlp_width: 8
  positions: rotary
  context_length: null
  rotary_base: 10000.0
  rotary_scaling: null
  sliding_window: null
  full_attention_layers: null
  sliding_rotary_base: null
  attention_scale: null
  norm: rms
  norm_eps: 1.0e-05
  post_norm: false
  branch_norms: before
  qk_norm: false
  zero_centered_gains: false
  activation: swiglu
  bias: false
  tie_embeddings: false
  scale_embeddings: false
  dropout: 0.0
  attention_dropout: 0.0
  init_std: 0.02
  zero_init_outputs: false
  base_width: null
  base_layers: null
  base_final_gain: null
  mlp:
    _target_: lmexp.models.MoE
    experts: 2
    top_k: 1
    renormalize: true
    balance: row
    balance_weight: 0.01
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
  max_bad_rows: 0
  subset: null
  revision: null
  split: train
  val_split: null
  streaming: false
  shards: 16
  shuffle_buffer: 1000
  val_documents: 1000
objective:
  _target_: lmexp.objectives.CrossEntropy
  z_loss: 0.0
adapter: null
optimizer:
  _target_: lmexp.optim.Muon
  lr: 0.02
  momentum: 0.95
  weight_decay: 0.0
  nesterov: true
  iterations: 5
  adamw:
    lr: 0.003
    betas:
    - 0.9
    - 0.95
    eps: 1.0e-08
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
  sequence_parallel: false
  cp: 1
  ep: 1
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
  memory_gb: null
eval:
  loss:
    _target_: lmexp.evals.Loss
    every: 2
    limit: 2
