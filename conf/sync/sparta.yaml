sparta:
  _target_: lmexp.sync.Sparta
  p: 0.05 # the share of each weight in an exchange
  every: 1 # steps between exchanges
  delay: 0 # exchanges until a mean is applied; it travels in the background meanwhile
  method: ema # or avg, weight_update; all the same without a delay
  correction: 1.0 # lambda: how much of the progress made during the delay is added to the mean
  momentum: 0.5 # mu, of ema
  nesterov: false
  adaptive_momentum: false # raise mu to 0.99 by the last exchange
  momentum_warmup: 1000 # exchanges before it starts to rise
  offload: false # hold exchanges in flight in host memory
