gradients:
  _target_: lmexp.monitors.Gradients
  every: 100 # steps
