# @package _global_
# GRPO with the loss of DAPO (arXiv 2503.14476): a higher upper clip, and no loss on truncated replies. Groups with equal rewards are not resampled.
defaults:
  - grpo

objective:
  updates: 4
  clip_high: 0.28
  mask_truncated: true
