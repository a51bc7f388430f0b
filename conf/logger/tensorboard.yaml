tensorboard:
  _target_: lmexp.loggers.TensorBoard
