# @package model
# The built-in MLP, in place of a preset's own.
mlp: null
