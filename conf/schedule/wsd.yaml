_target_: lmexp.optim.WarmupStableDecay
warmup_steps: null
warmup_fraction: null # with neither set, 2% of the run
decay_fraction: 0.4 # the last share of the run
decay: linear # or cosine
floor: 0.0 # a share of the peak rate
