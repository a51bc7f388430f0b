# DiLoCo: the replicas train apart, and every so often an outer optimizer applies their mean change.
diloco:
  _target_: lmexp.sync.DiLoCo
  every: 500 # the steps between outer steps
  outer:
    _target_: lmexp.optim.SGD # the outer optimizer, which may be any of torch's
    _partial_: true
    lr: 0.7 # the outer learning rate. A rate of 1 with no momentum is plain averaging
    momentum: 0.9 # the outer momentum
    nesterov: true # use Nesterov momentum in the outer step
  # key outer.weight_decay: the weight decay of the outer step
