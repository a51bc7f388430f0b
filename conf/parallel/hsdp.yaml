# Several copies of a sharded model.
defaults: [auto, _self_]
data_parallel: always
zero_stage: 3
replicate: 2
