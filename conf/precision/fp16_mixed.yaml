# @package _global_
# Weights and optimizer in fp32, and matrix products in fp16, with a dynamic loss scale.
precision: fp16_mixed
