# @package _global_
precision: fp16_mixed
