_target_: lmexp.data.Tokens
path: ??? # a file, folder, glob or hub name, or a list of them
val_path: null
val_fraction: 0.05 # the end of the data validates, unless val_path or val_split is set; 0 for no validation
dtype: null # of headerless shards, uint16, uint32, int32 or int64; null: the smallest that holds the tokenizer's ids
seq_len: 1024 # null, for rows of ids: the longest row's
isolate_documents: false # in shards, attention stops at the tokenizer's separator

# For a hub data set, or one saved with its splits:
subset: null
revision: null
split: train
val_split: null
