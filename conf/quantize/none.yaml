# @package _global_
quantize: null
