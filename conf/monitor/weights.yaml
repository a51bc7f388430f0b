weights:
  _target_: lmexp.monitors.Weights
  every: 100 # steps
