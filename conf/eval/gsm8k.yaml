# Word problems in arithmetic. The model writes a reply, and its final answer is checked.
gsm8k:
  _target_: lmexp.evals.Gsm8k
  every: null
  path: null # records with a `question` and an `answer`. `null` is the test split of `openai/gsm8k`
  shots: 5 # the solved examples shown before each question
  shots_path: null # where the solved examples come from. `null` takes the hub's training split or, if `path` is set, the first other problems there
  limit: null # score only the first so many questions
  max_tokens: 256 # the most tokens of a reply
  chat: false # ask each question under the chat template
