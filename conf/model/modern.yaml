# The model of `experiment=modern`. Its shape follows from `model.layers`.
defaults:
  - family/llama@_here_
  - _self_

layers: 2
width: ${calc:'128 * ceil(model.layers / 2)'}
heads: ${calc:'max(2, model.width // 128)'}
rotary_base: ${calc:'model.width ** 2 / 8'} # since the rows grow with the width
qk_norm: true
activation: squared_relu
zero_init_outputs: true
base_final_gain: 1.0 # so that a base_width, as a ladder sets, leaves that width as it is
embedding:
  _target_: lmexp.modern.ModernEmbedding
attention:
  _target_: lmexp.modern.ModernAttention
default_tokenizer:
  name: bytes
  size: null
# key embedding.bigram_rows: the size of a hashed table of token pairs that is added to the embedding, in rows for each token of the vocabulary. 0 turns the table off
# key embedding.bigram_gain: the factor on that table's rows
# key attention.key_offset: take half of each key's features from the token before
# key attention.value_gain: the factor on the value embeddings, which every second layer adds to its values. 0 turns them off
