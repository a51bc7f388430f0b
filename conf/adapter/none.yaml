# @package _global_
# No adapter: the model's own weights train.
adapter: null
