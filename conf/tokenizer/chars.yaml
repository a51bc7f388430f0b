# A token for each character, and a separator.
_target_: lmexp.data.Chars
alphabet: null # the characters. `null` takes those of the data; a stream, a mix and `data=tokens` need them given
