# @package data
# No transform of the records.
transform: null
