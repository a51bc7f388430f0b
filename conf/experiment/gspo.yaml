# @package _global_
# GRPO with the probability ratio of GSPO (arXiv 2507.18071): one ratio for each reply, and so a far narrower clip.
defaults:
  - grpo

objective:
  updates: 4
  ratio: sequence
  clip_low: 3.0e-4
  clip_high: 4.0e-4
