# @package _global_
# `bf16_mixed` where the hardware has bf16 instructions, and `fp32` elsewhere.
precision: auto
