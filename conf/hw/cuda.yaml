# NVIDIA GPUs.
defaults: [auto, _self_]
_target_: lmexp.hardware.Cuda
tf32: true # use TF32 for the fp32 matrix products of a 16-bit run. `precision=fp32` never uses TF32
