_target_: lmexp.data.Chars
alphabet: null # null: the characters of the data
