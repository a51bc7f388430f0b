defaults: [auto, _self_]
stages: 2
