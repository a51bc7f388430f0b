# @package model
block: null
