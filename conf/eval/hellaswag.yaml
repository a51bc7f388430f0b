hellaswag:
  _target_: lmexp.evals.HellaSwag
  every: 500 # steps; null for only after the last one
  path: null # a file, folder, glob or hub name; null for Rowan/hellaswag
  labels: null # a file with a label on each line, if the questions have none
  split: validation # of a hub or saved data set
  window: auto # tokens that the model sees at once: the length that it was made for, up to 2048
  limit: null # questions; null for all
  answers_file: null # JSON lines to write, with each question's log-likelihoods
