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
  dir: /tmp/runs/wrapped
  name: hf-2.68k
  metric: val/loss
  sample_tokens: 0
  import_paths: []
model:
  _target_: lmexp.models.hugging_face
  default_tokenizer:
    name: example/tiny-opt
    size: null
  name: example/tiny-opt
  revision: '1111111111111111111111111111111111111111'
  pretrained: true
  freeze_embeddings: false
  dropout: null
  trust_remote_code: false
  vocab_size: 257
  config:
    _remove_final_layer_norm: false
    activation_function: relu
    architectures:
    - OPTForCausalLM
    attention_dropout: 0.0
    bos_token_id: 2
    do_layer_norm_before: true
    dropout: 0.0
    dtype: float32
    enable_bias: true
    eos_token_id: 2
    ffn_dim: 8
    hidden_size: 8
    init_std: 0.02
    layer_norm_elementwise_affine: true
    layerdrop: 0.0
    max_position_embeddings: 16
    model_type: opt
    num_attention_heads: 2
    num_hidden_layers: 1
    pad_token_id: 1
    tie_word_embeddings: true
    transformers_version: 5.27.1
    use_cache: true
    vocab_size: 257
    word_embed_proj_dim: 8
tokenizer:
  _target_: lmexp.data.Bytes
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
  _target_: lmexp.optim.AdamW
  lr: 0.001
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  amsgrad: false
  fused: null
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
