# torch's AdamW. It is the default when a run starts from trained weights, at a rate that suits the objective.
_target_: lmexp.optim.AdamW
lr: 1.0e-3 # the peak learning rate
betas: [0.9, 0.95] # the decays of the moving averages of the gradient and of its square
eps: 1.0e-8 # the term added to the denominator of the update
weight_decay: 0.1 # the decoupled weight decay
amsgrad: false # use the AMSGrad variant
fused: null # use torch's fused kernel. `null` uses it wherever the device has it
