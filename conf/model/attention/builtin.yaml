# @package model
# The built-in attention, in place of a preset's own.
attention: null
