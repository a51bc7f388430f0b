# A toy task for `objective=grpo` that needs no files: the reply to "37=" is "7".
_target_: lmexp.data.LargerDigit
val_fraction: 0.1
seq_len: null
transform: null
val_transform: null
# unused: path val_path subset revision split val_split ignore_fields hold_out_first column
