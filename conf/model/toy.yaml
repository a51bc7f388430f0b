# A smaller `tiny`, for tasks that are learnt in seconds.
defaults: [tiny, _self_]
width: 64
layers: 2
