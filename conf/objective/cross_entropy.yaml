# Next-token prediction.
_target_: lmexp.objectives.CrossEntropy
# The next key has no value here, so that objective._target_=... can name a class without it.
# key z_loss: adds this factor times the squared log-sum-exp of the logits to each target's loss, which keeps the logits from drifting
