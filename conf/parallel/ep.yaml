defaults: [auto, _self_]
ep: 2
