# English web pages, streamed.
defaults: [text, _self_]

path: allenai/c4
subset: en
val_split: validation
streaming: true
seq_len: 1024
