samples:
  _target_: lmexp.monitors.Samples
  every: 1000 # steps
  prompts: ["\n"]
  chat: false # reply to each prompt, under the chat template
  max_tokens: 48
  temperature: 0.8 # 0 takes the likeliest token
