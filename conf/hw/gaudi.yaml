# Intel Gaudi cards.
defaults: [auto, _self_]
_target_: lmexp.hardware.Gaudi
lazy: false # use Gaudi's legacy lazy mode, which can neither compile nor shard
