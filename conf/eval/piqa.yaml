# Multiple choice on physical common sense.
piqa:
  _target_: lmexp.evals.Piqa
  every: 500
  path: null # the questions: a file, folder, glob or hub name. `null` is `baber/piqa`
  labels: null
  split: validation
  window: auto
  limit: null
  answers_file: null
