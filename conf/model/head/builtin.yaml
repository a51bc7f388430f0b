# @package model
# The built-in head, in place of a preset's own.
head: null
