# The tokenizer of `init_from`, or else the one that the model names.
_target_: auto
