# A reward model, trained on pairs from `data=preference`. Its export can be a reward for GRPO.
_target_: lmexp.objectives.RewardModel
