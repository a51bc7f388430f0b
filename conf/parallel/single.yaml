# One process, however many devices there are.
defaults: [auto, _self_]
data_parallel: never
