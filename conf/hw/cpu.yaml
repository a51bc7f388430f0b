# The CPU, even where there is an accelerator.
defaults: [auto, _self_]
_target_: lmexp.hardware.Cpu
