# Weights & Biases.
wandb:
  _target_: lmexp.loggers.Wandb
  project: lmexp # the project that the run belongs to
  entity: null # the user or team. `null` takes your default
  mode: null # `online`, `offline` or `disabled`. `null` follows `WANDB_MODE`, and is otherwise `online`
  tags: null # a list of tags for the run
  timeout_seconds: 30.0 # the longest wait for the server, at the start and at the end
