# The comments in this folder are the source of docs/reference/keys.md: see docs/generate_reference.py.
defaults:
  - _self_
  - model: tiny # the architecture and its size
  - model/attention: null
  - model/mlp: null
  - model/block: null
  - model/norm: null
  - model/embedding: null
  - model/head: null
  - tokenizer: auto # how text becomes tokens
  - data: stdlib # what the model trains on
  - data/transform: null
  - objective: cross_entropy # the loss that training minimises
  - adapter: none # a small set of weights that trains in place of the model's own
  - optimizer: muon # the rule that updates the weights
  - schedule: wsd # how the learning rate changes over the run
  - precision: auto # the number formats of training
  - quantize: none # low-bit training of the linear layers
  - parallel: auto # the layout: how the run is divided among devices
  - sync: [none] # low-communication training
  - hw: auto # the hardware, and how the processes are started
  - /eval/loss # stays on beside any other eval
  - eval: [loss] # what is scored during and after training
  - logger: [none] # the trackers that are sent the metrics
  - monitor: [none] # further measurements during training
  - experiment: null # a whole recipe, which chooses options and sets keys in the other groups
  - override hydra/help: lmexp
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0 # the random seed. It fixes the initial weights, the order of the rows, and dropout
init_from: null # the weights to start from: a run, a checkpoint, a Hugging Face model, a peft adapter, or a folder of DeepSpeed layers
init_weights: model # which weights to take from the run in `init_from`: `model`, or `ema` for their moving average
fork_from: null # the checkpoint that a fork continues. `lmexp fork` sets this key

train:
  steps: null # the length of the run, in steps. If no length is set, the run has 400 steps, and from trained weights at most one pass over the data
  epochs: null # the length in passes over the data, in place of `steps`. It is rounded up to whole steps
  tokens: null # the length in tokens, in place of `steps`. It is rounded up to whole steps
  batch_size: 16 # the global batch: the rows of one step, over all ranks and replicas
  batch_ramp: [] # other batch sizes for the first steps, such as `[{until: 100, batch_size: 4}]`
  micro_batch_size: null # the rows of one forward pass. Gradients accumulate over a step's passes. `null` takes as many rows as the layout and the device's memory allow
  clip_norm: 1.0 # the gradient is clipped to this norm, taken over the whole model. `null` or 0 turns clipping off
  decay_norms_and_biases: false # whether weight decay also applies to norm weights and biases
  param_groups: [] # other settings for the parameters whose names match a pattern, such as `[{match: "blocks.*.mlp.*", lr_scale: 0.5, weight_decay: 0}]`. `optimizer: adamw` gives a group to AdamW. A parameter belongs to the first group that matches
  schedules: [] # keys that move linearly with the step, such as `[{key: optimizer.momentum, steps: [0, 300], values: [0.85, 0.95]}]`. `fractions` of the run may replace `steps`
  freeze: [] # name patterns of the parameters that do not train, such as `[embedding.*]`
  ema_decay: null # keep an exponential moving average of the weights with this decay, such as 0.999
  skip_spikes: null # skip an update whose loss or gradient norm is this many standard deviations above its mean over the last 64 steps
  skip_steps: [] # the steps whose updates are skipped
  max_skipped_steps: 5 # this many non-finite gradients in a row end the run as `diverged`
  patience: null # finish after this many evaluations in a row without a better `run.metric`
  stop_at: null # save and pause after this step. The learning rate still follows the schedule of the full length
  log_every: 1 # the steps between records of metrics. Evaluated steps and the last step are always recorded
  compile: null # whether to use `torch.compile` for each block, the head with the loss, and on a GPU Muon's step. `null` compiles on a GPU only
  activation_checkpointing: null # what the backward pass recomputes: nothing (`false`), all but matrix products and attention (`selective`), or whole blocks (`true`). On a GPU, `null` takes the first of these with which one row fits
  deterministic: false # allow only deterministic kernels. A GPU needs this to repeat a run bit for bit

sync:
  replicas: null # the number of copies of the model that train apart between exchanges. `null` makes a replica of each data-parallel rank

logger: {}
monitor: {}

checkpoint:
  every: 500 # the steps between checkpoints. The last step is always saved
  every_minutes: null # also save a checkpoint after this many minutes
  keep: 2 # how many of the latest checkpoints stay. The best by `run.metric` stays too
  keep_every: null # the steps between checkpoints that are never deleted

profile:
  enabled: false # trace a few steps with torch's profiler, into the run's `profile/` folder
  wait: 2 # the steps that pass before the profiler starts
  warmup: 1 # the steps for which the profiler then runs without recording
  active: 3 # the steps that are traced
  shapes: false # also record the shapes of each operator's inputs
  memory: false # also record memory allocations
  stacks: false # also record Python call stacks

run:
  dir: null # the run's folder. If the folder holds the same experiment already, that run continues. `null` makes a new folder under `runs/`
  name: null # the name that trackers show. `null` names the model and its size
  metric: null # the metric that picks the best checkpoint and ranks a sweep's jobs. `null` takes the objective's own, such as `val/loss`
  sample_tokens: 200 # the tokens of sample text to print at the end of a run on running text, if the checkpoint is under 200 MB
  import_paths: [] # the folders from which your own code is imported. Each `--config-dir` is added for you
  model_overrides: [] # the `model` keys that may differ from those of the starting weights. Each `model` key that you override is added for you

hydra:
  output_subdir: null
  job:
    name: lmexp
    chdir: false
  sweep:
    subdir: . # lmexp names the job folders
