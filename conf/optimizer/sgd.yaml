_target_: lmexp.optim.SGD
lr: 0.1
momentum: 0.0
nesterov: false
weight_decay: 0.0
