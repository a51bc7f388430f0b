# Logs the root mean square of each block's output, and the block's largest attention logit.
activations:
  _target_: lmexp.monitors.Activations
  every: 100
