# A byte-level BPE, trained on the run's training data.
_target_: lmexp.data.Bpe
size: 8192 # the size of the vocabulary, including the 256 bytes, the separator and ChatML's two tokens
sample_chars: 100_000_000 # the most characters to train the tokenizer on. A larger corpus is sampled
