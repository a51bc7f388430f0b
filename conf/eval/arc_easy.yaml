arc_easy:
  _target_: lmexp.evals.ArcEasy
  every: 500 # steps; null for only after the last one
  path: null # a file, folder, glob or hub name; null for allenai/ai2_arc
  split: test # of a hub or saved data set
  window: null # tokens that the model sees at once; null for its context
  limit: null # questions; null for all
  answers_file: null # JSON lines to write, with each question's log-likelihoods
