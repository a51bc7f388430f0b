# The source code of the running Python's own library, which needs no download.
_target_: lmexp.data.Stdlib
seq_len: 128
isolate_documents: false
transform: null
val_transform: null
