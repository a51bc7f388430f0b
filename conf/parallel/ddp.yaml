defaults: [auto, _self_]
data_parallel: always
