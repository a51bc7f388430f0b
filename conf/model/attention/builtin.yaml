# @package model
attention: null
