_target_: lmexp.data.Bytes
