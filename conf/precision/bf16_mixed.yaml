# @package _global_
# Weights and optimizer in fp32, and matrix products in bf16.
precision: bf16_mixed
