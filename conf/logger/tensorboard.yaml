# TensorBoard files, in the run's `tensorboard/` folder.
tensorboard:
  _target_: lmexp.loggers.TensorBoard
