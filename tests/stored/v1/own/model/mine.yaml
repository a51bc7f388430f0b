_target_: parts.model
width: 8
