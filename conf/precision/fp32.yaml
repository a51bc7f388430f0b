# @package _global_
precision: fp32
