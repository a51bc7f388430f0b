defaults: [auto, _self_]
_target_: lmexp.hardware.Cuda
tf32: true # for the fp32 products of a mixed-precision run
