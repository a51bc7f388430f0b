# Pairs of a chosen and a rejected reply, for DPO and reward models; or labelled replies, for KTO.
_target_: lmexp.data.Preference
path: ???
val_path: null
val_fraction: 0.05
hold_out_first: true
chat: false # put plain strings under the chat template too, as messages are
template: auto
special_tokens: null
seq_len: auto # the length of a row, which holds both sides of a pair. `auto` fits the longest pair that the model can take
pack: true
ignore_fields: null
transform: null
val_transform: null

subset: null
revision: null
split: train
val_split: null
