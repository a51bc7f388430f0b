# Warm-up, a constant rate, and a decay at the end.
_target_: lmexp.optim.WarmupStableDecay
warmup_steps: null # the length of the linear warm-up, in steps. If neither this key nor `warmup_fraction` is set, the warm-up is 2% of the run
warmup_fraction: null # the length of the warm-up as a share of the run, in place of `warmup_steps`
decay_fraction: 0.4 # the share at the end of the run over which the rate decays
decay: linear # the shape of the decay: `linear` or `cosine`
floor: 0.0 # the final rate, as a share of the peak rate
