# AdamW with bf16 weights and moments, and stochastic rounding. It chooses `precision=bf16`.
_target_: lmexp.optim.AdamWBf16
lr: 1.0e-3
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.1
compile: null
