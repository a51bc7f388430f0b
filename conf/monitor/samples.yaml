# Logs text that the model writes.
samples:
  _target_: lmexp.monitors.Samples
  every: 1000
  prompts: ["\n"] # the texts to continue
  chat: false # reply to each prompt under the chat template
  max_tokens: 48 # the most tokens of a sample
  temperature: 0.8 # the sampling temperature. 0 takes the likeliest token
