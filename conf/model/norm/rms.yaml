# @package model
norm: rms
