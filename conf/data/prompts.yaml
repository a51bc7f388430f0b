# Prompts to which the model writes its own replies, for GRPO and on-policy distillation.
_target_: lmexp.data.Prompts
path: ???
val_path: null
val_fraction: 0.05
hold_out_first: true
chat: false
template: auto
special_tokens: null
column: prompt # the field that holds the prompt, as text or as a list of messages
system: null # a system message for the prompts that lack one. It implies `chat=true`
seq_len: auto # the length of a row, which holds a prompt and `objective.max_new_tokens`. `auto` fits the longest prompt that the model can take
ignore_fields: null # the names of columns and message fields to leave out of the prompt
transform: null
val_transform: null

subset: null
revision: null
split: train
val_split: null
