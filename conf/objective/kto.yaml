# KTO, on single replies with a label, or on pairs, from `data=preference`.
_target_: lmexp.objectives.Kto
beta: 0.1 # a higher value keeps the model nearer to the reference
desirable_weight: null # the weight of a good reply's loss. `null` is 1, but if both weights are `null` and one label is much rarer, lmexp balances the labels
undesirable_weight: null # the weight of a bad reply's loss
