# Novels, a sentence to a row. It has no validation split.
defaults: [text, _self_]

path: bookcorpus/bookcorpus
revision: refs/convert/parquet # the hub's Parquet copy; the main branch has only a loading script
val_fraction: 0.001
seq_len: 1024
