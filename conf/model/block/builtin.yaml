# @package model
# The built-in block, in place of a preset's own.
block: null
