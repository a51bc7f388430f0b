gsm8k:
  _target_: lmexp.evals.Gsm8k
  every: null # steps; null for only after the last one
  path: null # records with a question and an answer; null for the test split of openai/gsm8k
  shots: 5 # solved examples before each question
  shots_path: null # where they are from; null for the hub's training split, or with a path its first other problems
  limit: null # questions; null for all
  max_tokens: 256 # of a reply
  chat: false # ask under the chat template
