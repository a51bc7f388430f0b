# KTO, on single replies with a label, or on pairs, from `data=preference`.
_target_: lmexp.objectives.Kto
beta: 0.1 # a higher value keeps the model nearer to the reference
desirable_weight: 1.0 # the weight of a good reply's loss. Raise the weight of the rarer label, until both labels weigh about the same in total
undesirable_weight: 1.0 # the weight of a bad reply's loss
