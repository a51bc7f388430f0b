# @package model
# LayerNorm.
norm: layer
