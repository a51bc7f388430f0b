seed: 0
init_from: null
init_weights: model
fork_from: null
train:
  steps: null
  epochs: 1.0
  tokens: null
  batch_size: 4
  batch_ramp: []
  micro_batch_size: null
  clip_norm: 1.0
  decay_norms_and_biases: false
  param_groups: []
  freeze: []
  ema_decay: null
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
  dir: /tmp/runs/lora
  name: smollm2_135m_instruct-2.7k
  metric: val/loss
  sample_tokens: 0
  import_paths: []
  model_overrides:
  - name
model:
  _target_: lmexp.models.hugging_face
  default_tokenizer:
    name: example/tiny-llama
    size: null
  name: example/tiny-llama
  revision: '1111111111111111111111111111111111111111'
  pretrained: true
  freeze_embeddings: false
  dropout: null
  trust_remote_code: false
  vocab_size: 260
  config:
    architectures:
    - LlamaForCausalLM
    attention_bias: false
    attention_dropout: 0.0
    bos_token_id: null
    dtype: float32
    eos_token_id: 256
    head_dim: 4
    hidden_act: silu
    hidden_size: 8
    initializer_range: 0.02
    intermediate_size: 8
    max_position_embeddings: 512
    mlp_bias: false
    model_type: llama
    num_attention_heads: 2
    num_hidden_layers: 1
    num_key_value_heads: 1
    pad_token_id: null
    pretraining_tp: 1
    rms_norm_eps: 1.0e-06
    rope_parameters:
      rope_theta: 10000.0
      rope_type: default
    tie_word_embeddings: true
    transformers_version: 5.27.1
    use_cache: true
    vocab_size: 260
  wrapped: false
  balance: null
  balance_weight: null
tokenizer:
  _target_: lmexp.data.HuggingFace
  name: example/tiny-llama
  trust_remote_code: false
data:
  _target_: lmexp.data.Chat
  path: /tmp/runs/chats.jsonl
  val_path: null
  val_fraction: 0.05
  template: auto
  special_tokens: null
  seq_len: 512
  pack: true
  isolate_documents: true
  overlong: drop
  reply_column: null
  ignore_fields: null
  subset: null
  revision: null
  split: train
  val_split: null
objective:
  _target_: lmexp.objectives.CrossEntropy
  z_loss: 0.0
adapter:
  _target_: lmexp.adapters.Lora
  rank: 2
  alpha: 32.0
  match: '*'
  dropout: 0.1
  rslora: false
  base: auto
  base_path: null
optimizer:
  _target_: lmexp.optim.AdamW
  lr: 0.0002
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  amsgrad: false
  fused: null
schedule:
  _target_: lmexp.optim.Linear
  warmup_steps: null
  warmup_fraction: null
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
