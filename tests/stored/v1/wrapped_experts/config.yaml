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
  dir: /tmp/runs/wrapped_experts
  name: hf-4.93k
  metric: val/loss
  sample_tokens: 0
  import_paths: []
model:
  _target_: lmexp.models.hugging_face
  default_tokenizer:
    name: example/tiny-mixtral
    size: null
  name: example/tiny-mixtral
  revision: '1111111111111111111111111111111111111111'
  pretrained: true
  freeze_embeddings: false
  dropout: null
  trust_remote_code: false
  vocab_size: 257
  config:
    architectures:
    - MixtralForCausalLM
    attention_dropout: 0.0
    bos_token_id: 1
    dtype: float32
    eos_token_id: 2
    head_dim: null
    hidden_act: silu
    hidden_size: 8
    initializer_range: 0.02
    intermediate_size: 8
    max_position_embeddings: 16
    model_type: mixtral
    num_attention_heads: 2
    num_experts_per_tok: 2
    num_hidden_layers: 1
    num_key_value_heads: 1
    num_local_experts: 3
    output_router_logits: false
    pad_token_id: null
    rms_norm_eps: 1.0e-05
    rope_parameters:
      rope_theta: 1000000.0
      rope_type: default
    router_aux_loss_coef: 0.001
    router_jitter_noise: 0.0
    sliding_window: null
    tie_word_embeddings: false
    transformers_version: 5.27.1
    use_cache: true
    vocab_size: 257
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
