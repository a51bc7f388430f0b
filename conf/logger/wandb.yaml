wandb:
  _target_: lmexp.loggers.Wandb
  project: lmexp
  entity: null # null: your default one
  mode: null # online, offline or disabled; null follows WANDB_MODE
  tags: null
  timeout_seconds: 30.0 # the longest wait for the server, at the start and at the end
