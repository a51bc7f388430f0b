_target_: lmexp.optim.Constant
warmup_steps: null
warmup_fraction: null # with neither set, 2% of the run
