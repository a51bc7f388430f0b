# @package _global_
adapter: null
