defaults: [auto, _self_]
_target_: lmexp.hardware.Cpu
