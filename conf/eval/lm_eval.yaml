lm_eval:
  _target_: lmexp.evals.LmEval
  every: null # steps; null for only after the last one
  tasks: ??? # names of lm-evaluation-harness's tasks, groups or tags: [arc_easy,lambada_openai]
  include_path: null # a folder with task files of your own
  limit: null # documents of each task; null for all
  shots: null # null for each task's own number
  window: null # tokens that the model sees at once; null for its context
