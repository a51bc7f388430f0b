_target_: lmexp.optim.Linear
warmup_steps: null
warmup_fraction: null # with neither set, 2% of the run
floor: 0.0 # a share of the peak rate
