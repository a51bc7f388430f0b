# Documents from files or the hub, joined and cut into rows of equal length.
_target_: lmexp.data.Text
path: ??? # the training data: a file, folder, glob or hub name, or a list of them
val_path: null # the validation data, in the same forms. Its files do not train, even if `path` includes them
val_fraction: 0.05 # the share at the end of the data that validates, unless `val_path` or `val_split` is set. 0 turns validation off
column: text # the field of each record that holds the text
seq_len: 128 # the length of a row, in tokens
isolate_documents: false # keep attention inside each document of a row, and restart the positions at each
parse_special_tokens: false # read a special token that is spelt in the text, such as `<|endoftext|>`, as that token
max_bad_rows: 0 # how many malformed records to skip. In a stream, each reader may skip this many in each epoch
transform: null # your function or class that changes or drops each training record, named by `data.transform._target_`
val_transform: null # a transform for the validation records, which otherwise stay as they are

subset: null # the subset of a hub data set
revision: null # the branch, tag or commit of a hub data set
split: train # the training split of a hub data set, or of a data set that was saved with its splits
val_split: null # the split that validates, in place of `val_fraction`

streaming: false # read and tokenize the data during training, with no cache
shards: 16 # the number of readers among which a stream is divided, whatever the number of ranks
shuffle_buffer: 1000 # the documents that each reader of a stream shuffles at a time
val_documents: 1000 # the most documents on which a stream validates
