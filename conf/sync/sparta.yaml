# SPARTA: the replicas average a few of their weights at a time.
sparta:
  _target_: lmexp.sync.Sparta
  p: 0.05 # the share of each weight tensor that one exchange averages
  every: 1 # the steps between exchanges
  delay: 0 # the exchanges that pass before a mean is applied. Meanwhile the mean travels in the background
  method: ema # how a delayed mean is corrected for the progress since: not at all (`avg`), by that progress (`weight_update`), or by its moving average (`ema`)
  correction: 1.0 # how much of the progress that was made during the delay is added to the mean (the paper's lambda)
  momentum: 0.5 # the decay of the moving average under `ema` (the paper's mu)
  nesterov: false # use the Nesterov form of that moving average
  adaptive_momentum: false # raise `momentum` along half a cosine, to 0.99 at the last exchange
  momentum_warmup: 1000 # the exchanges before `momentum` starts to rise
  offload: false # hold the exchanges that are in flight in host memory
