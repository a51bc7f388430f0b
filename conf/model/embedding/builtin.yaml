# @package model
# The built-in embedding, in place of a preset's own.
embedding: null
