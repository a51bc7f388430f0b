# Warm-up, then a constant rate.
_target_: lmexp.optim.Constant
warmup_steps: null
warmup_fraction: null
