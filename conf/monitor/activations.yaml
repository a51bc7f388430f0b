activations:
  _target_: lmexp.monitors.Activations
  every: 100 # steps
