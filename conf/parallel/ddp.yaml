# Data parallelism: each rank has the whole model.
defaults: [auto, _self_]
data_parallel: always
