# The running Python's own library source: no download.
_target_: lmexp.data.Stdlib
seq_len: 128
isolate_documents: false
