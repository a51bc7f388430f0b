# Logs the norm of each parameter's gradient, before clipping.
gradients:
  _target_: lmexp.monitors.Gradients
  every: 100 # the steps between measurements
