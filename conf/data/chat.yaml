# Conversations. Only the assistant's replies are learnt.
_target_: lmexp.data.Chat
path: ???
val_path: null
val_fraction: 0.05
hold_out_first: true # cut off `val_fraction` before long examples are dropped, so that `seq_len` does not change which examples validate
template: auto # the chat template: `chatml`, `instructlab` or a Jinja file. `auto` takes the tokenizer's, or ChatML if the tokenizer has none
special_tokens: null # tokens to add to the tokenizer. List those that your messages use, and those of your template that do not look like `<|this|>`
seq_len: auto # the length of a row. `auto` fits the longest conversation that the model can take
pack: true # fill each row with several whole examples. `false` gives each example a padded row of its own
isolate_documents: true
overlong: drop # whether to `drop` or `truncate` a conversation that is longer than a row
reply_column: null # the column that holds the reply, such as `chosen` in a file of preference pairs
ignore_fields: null # the names of columns and message fields to leave unread
transform: null
val_transform: null

subset: null
revision: null
split: train
val_split: null
