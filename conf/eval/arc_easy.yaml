# Multiple choice on school science.
arc_easy:
  _target_: lmexp.evals.ArcEasy
  every: 500
  path: null # the questions: a file, folder, glob or hub name. `null` is `allenai/ai2_arc`
  split: test
  window: auto
  limit: null
  answers_file: null
  # unused: labels
