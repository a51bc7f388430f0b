# Stochastic gradient descent.
_target_: lmexp.optim.SGD
lr: 0.1 # the peak learning rate
momentum: 0.0 # the momentum factor
nesterov: false # use Nesterov momentum
weight_decay: 0.0 # the weight decay
