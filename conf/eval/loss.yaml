loss:
  _target_: lmexp.evals.Loss
  every: 500 # steps; null for only after the last one
  limit: null # rows; null for the whole validation split
