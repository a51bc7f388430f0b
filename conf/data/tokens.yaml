# Token ids that were made elsewhere: binary shards, or records with `input_ids`.
_target_: lmexp.data.Tokens
path: ???
val_path: null
val_fraction: 0.05
dtype: null # the type of the ids in shards that have no header: `uint16`, `uint32`, `int32` or `int64`. `null` takes the smallest that holds the tokenizer's ids
seq_len: 1024 # the length of a row. For records of ids, `null` takes the length of the longest
isolate_documents: false # in shards, stop attention at each of the tokenizer's separators

subset: null
revision: null
split: train
val_split: null
