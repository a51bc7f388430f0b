# Multiple choice: how does an everyday scene go on?
hellaswag:
  _target_: lmexp.evals.HellaSwag
  every: 500
  path: null # the questions: a file, folder, glob or hub name. `null` is `Rowan/hellaswag`
  labels: null # a file with one label on each line, in the order of the questions. It replaces their own labels
  split: validation
  window: auto
  limit: null # score only the first so many questions
  answers_file: null # a JSON lines file to write, with each question's answer, the model's choice and the log-likelihoods
