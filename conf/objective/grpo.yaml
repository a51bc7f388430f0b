# GRPO: reinforcement learning on `data=prompts`. `train.batch_size` counts prompts.
_target_: lmexp.objectives.Grpo
reward:
  _target_: lmexp.objectives.ExactAnswer # the reward: your own function of `(record, text)`, or a built-in class. `ExactAnswer` checks the final answer. `lmexp.objectives.Pattern` looks for `objective.reward.regex`, and `lmexp.objectives.Classifier` asks the reward model in `objective.reward.model`
group_size: 8 # the replies that are sampled for each prompt
max_new_tokens: 256 # the most tokens of a whole reply, including the results of any tools
scale_rewards: true # divide each advantage by the standard deviation of its group's rewards. `false` is Dr. GRPO
show_every: 10 # the steps between logs of the best and the worst reply
temperature: 1.0 # the temperature at which replies are sampled
kl_weight: 0.0 # the weight of a KL penalty that holds the model near its starting weights
updates: 1 # the optimizer steps on each set of sampled replies
clip_low: 0.2 # with several updates, the probability ratio is clipped below at `1 - clip_low`
clip_high: 0.2 # with several updates, the probability ratio is clipped above at `1 + clip_high`
ratio: token # `token` gives each token its own probability ratio. `sequence` gives it the geometric mean over its reply, as GSPO does
mask_truncated: false # leave replies that were cut short out of the loss. Their rewards still count in the group's mean
max_turns: 8 # the most turns that the model takes in one reply, when it has tools
tool_timeout: 30.0 # the seconds that a tool call may take. After that, the model is given an error
grading_timeout: 600.0 # the seconds that a step's `async` rewards may take together. After that, the run saves and fails
# key reward.column: for `ExactAnswer`, the column that holds the answer. A dot names a field inside a column
# key rewards: several rewards by name, in place of `reward`. Each has `objective.rewards.NAME._target_` and a `weight`, and is logged as `rewards/NAME`
# key tools: the Python functions that the model may call, such as `[mine.add,mine.search]`
