# Warm-up, then half a cosine down to the floor.
_target_: lmexp.optim.Cosine
warmup_steps: null
warmup_fraction: null
floor: 0.1
