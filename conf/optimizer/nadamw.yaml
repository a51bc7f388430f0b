# torch's NAdam, with decoupled weight decay.
_target_: lmexp.optim.NAdamW
lr: 1.0e-3
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.1
momentum_decay: 4.0e-3 # how quickly NAdam's momentum rises
