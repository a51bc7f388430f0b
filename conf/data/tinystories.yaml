# Short synthetic stories in simple words.
defaults: [text, _self_]

path: roneneldan/TinyStories
val_split: validation
seq_len: 512
