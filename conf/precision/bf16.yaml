# @package _global_
# Weights, optimizer and matrix products in bf16.
precision: bf16
