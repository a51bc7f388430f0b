# Its key z_loss (0.0) is not listed, so that objective._target_=... can name a class without it.
_target_: lmexp.objectives.CrossEntropy
