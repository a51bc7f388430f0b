# Web pages, about 9B GPT-2 tokens. It has no validation split.
defaults: [text, _self_]

path: Skylion007/openwebtext
val_fraction: 0.0005
seq_len: 1024
