# Direct preference optimisation and its variants, on pairs from `data=preference`.
_target_: lmexp.objectives.Dpo
variant: dpo # the loss: `dpo`, `normalised` (by length), `ipo`, `simpo` or `orpo`
beta: null # the scale of the loss. A higher value keeps the model nearer to the reference; under `orpo` it weighs the odds ratio. `null` is 0.1, and 2 for `simpo`
gamma: 0.5 # the margin of `simpo`
