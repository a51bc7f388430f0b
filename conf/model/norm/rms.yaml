# @package model
# RMSNorm.
norm: rms
