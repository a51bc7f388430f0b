# Warm-up, then a straight line down to the floor.
_target_: lmexp.optim.Linear
warmup_steps: null
warmup_fraction: null
floor: 0.0
