# Context parallelism.
defaults: [auto, _self_]
cp: 2
