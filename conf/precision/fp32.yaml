# @package _global_
# Weights, optimizer and matrix products in fp32.
precision: fp32
