# @package _global_
# No quantization.
quantize: null
