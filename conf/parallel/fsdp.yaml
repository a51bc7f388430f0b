# Data parallelism with sharded weights, gradients and optimizer state.
defaults: [auto, _self_]
data_parallel: always
zero_stage: 3
