# Tasks of lm-evaluation-harness.
lm_eval:
  _target_: lmexp.evals.LmEval
  every: null
  tasks: ??? # the names of the harness's tasks, groups or tags, such as `[arc_easy,lambada_openai]`
  include_path: null # a folder with task files of your own
  limit: null # score only the first so many documents of each task
  shots: null # the solved examples shown before each question. `null` takes each task's own number
  window: null # the most tokens that the model sees at once. `null` is the length that the model was made for
