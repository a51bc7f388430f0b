defaults:
  - _self_
  - model: tiny
  - tokenizer: auto
  - data: stdlib
  - optimizer: muon
  - schedule: wsd
  - precision: auto
  - quantize: none
  - parallel: auto
  - sync: [none]
  - hw: auto
  - /eval/loss # stays on beside any other eval
  - eval: [loss]
  - logger: [none]
  - experiment: null
  - override hydra/help: lmexp
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
init_from: null # a run, a Hugging Face checkpoint, or a folder of DeepSpeed layers
fork_from: null # the checkpoint that `lmexp fork` continues

train:
  # The length, in one of three units. With none of them, 400 steps.
  steps: null
  epochs: null
  tokens: null
  batch_size: 16 # rows per step, over all ranks and replicas
  micro_batch_size: null # rows per forward pass; null is as many as the layout and the device's memory allow
  clip_norm: 1.0 # null or 0 turns clipping off
  decay_norms_and_biases: false
  max_skipped_steps: 5 # this many non-finite gradients in a row end the run as diverged
  stop_at: null # pause after this step, without bending the schedule
  log_every: 1
  compile: null # null is true on a GPU
  activation_checkpointing: false
  deterministic: false # refuse kernels whose results vary from run to run

sync:
  replicas: null # null is every data-parallel rank

logger: {}

checkpoint:
  every: 500
  every_minutes: null
  keep: 2 # the latest ones; the best by val/loss is kept too
  keep_every: null # steps between permanent snapshots

profile:
  enabled: false
  wait: 2
  warmup: 1
  active: 3
  shapes: false
  memory: false
  stacks: false

run:
  dir: null # null is a new folder under runs/
  name: null # null is the model and its size
  metric: val/loss # what a job returns to a sweeper
  sample_tokens: 200 # of generated text, shown when a small model finishes
  import_paths: [] # where a `_target_` of your own is found; --config-dir adds itself
  model_overrides: [] # model keys that may differ from the starting weights' own; an override adds itself

hydra:
  output_subdir: null
  job:
    name: lmexp
    chdir: false
  sweep:
    subdir: . # lmexp names the job folders
