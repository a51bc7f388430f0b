# @package model
norm: layer
