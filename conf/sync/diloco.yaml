diloco:
  _target_: lmexp.sync.DiLoCo
  every: 500 # steps between outer steps
  outer: # any torch optimizer; lr 1 with momentum 0 is plain averaging
    _target_: lmexp.optim.SGD
    _partial_: true
    lr: 0.7
    momentum: 0.9
    nesterov: true
