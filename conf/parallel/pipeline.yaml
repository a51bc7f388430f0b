# Pipeline parallelism.
defaults: [auto, _self_]
stages: 2
