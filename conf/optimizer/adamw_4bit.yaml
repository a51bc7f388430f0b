# AdamW with torchao's block-quantized 4-bit moments.
_target_: lmexp.optim.AdamW4bit
lr: 1.0e-3
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.1
compile: null
