_target_: lmexp.optim.AdamW
lr: 1.0e-3
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.1
amsgrad: false
fused: null # null: wherever the device has the kernel
