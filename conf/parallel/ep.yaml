# Expert parallelism.
defaults: [auto, _self_]
ep: 2
