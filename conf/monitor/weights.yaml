# Logs the norm of each parameter, and the size of its update relative to that norm.
weights:
  _target_: lmexp.monitors.Weights
  every: 100
