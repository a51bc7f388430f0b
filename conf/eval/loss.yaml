# The loss on the run's validation data. It stays on beside any other eval.
loss:
  _target_: lmexp.evals.Loss
  every: 500 # the steps between evaluations. `null` evaluates only after the last step
  limit: null # score only this many examples, or stretches of 128 tokens of running text. `null` scores all the validation data
  limit_alike: true # `false` makes `limit` count rows, starting with a mix's first source. The text that is scored then depends on `data.seq_len`
