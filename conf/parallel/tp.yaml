# Tensor parallelism.
defaults: [auto, _self_]
tp: 2
