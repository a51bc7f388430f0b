# With data=prompts. train.batch_size counts prompts.
_target_: lmexp.objectives.Grpo
reward:
  _target_: lmexp.objectives.ExactAnswer # or lmexp.objectives.Pattern, or your own function of (record, text)
group_size: 8 # replies to each prompt
max_new_tokens: 256
scale_rewards: true # divide by a group's deviation; false is Dr. GRPO
show_every: 10 # steps between logged sample replies
