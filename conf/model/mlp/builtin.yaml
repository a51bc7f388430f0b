# @package model
mlp: null
