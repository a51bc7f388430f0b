# A narrower `shakespeare` with a table of character pairs, which does what wider layers would take many steps to learn.
defaults: [shakespeare, _self_]
heads: 2
head_width: 32
mlp_width: 128
init_std: 0.05
embedding:
  _target_: lmexp.modern.ModernEmbedding
  bigram_rows: 16
