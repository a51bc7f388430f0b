loss:
  _target_: lmexp.evals.Loss
  every: 500 # steps; null for only after the last one
  limit: null # examples, or stretches of 128 tokens of running text; null for the whole validation split
  limit_alike: true # false: limit counts rows, whose text depends on data.seq_len, from a mix's first source on
