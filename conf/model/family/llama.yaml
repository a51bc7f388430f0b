# Every preset of the built-in decoder takes these keys. The defaults here are Llama's, and a preset changes some of them.
_target_: lmexp.models.Decoder
default_tokenizer:
  name: TinyLlama/TinyLlama_v1.1 # the tokenizer that `tokenizer=auto` takes: `bytes` or a hub name. This default is Llama 2's vocabulary, under Apache-2.0
  size: 32000 # the size of that tokenizer's vocabulary, so that a plan needs no download
vocab_size: null # the rows of the embedding table. `null` takes the tokenizer's size, and a larger value pads the table
width: ??? # the width of the residual stream
layers: ??? # the number of blocks
heads: ??? # the number of attention heads
kv_heads: null # the number of key and value heads. Fewer than `heads` gives grouped-query attention. `null` is `heads`
head_width: null # the width of each head. `null` is `width / heads`
mlp_width: null # the MLP's hidden width. `null` is 4 times `width`; under `swiglu` and `geglu` it is 8/3 times, rounded up to a multiple of 64
positions: rotary # the position encoding: `rotary` (RoPE), `learned`, `sinusoidal` or `none`
context_length: null # the longest row that the model takes. `null` is no limit, though generation keeps to the length that the model trained on. Learned positions take `data.seq_len`
rotary_base: 10000.0 # the base of RoPE's frequencies (theta)
rotary_scaling: null # scales RoPE for longer rows, such as `{type: linear, factor: 2}`. The types `llama3` and `yarn` take the keys that transformers uses
sliding_window: null # how many tokens a query sees, its own included. `null` is all
full_attention_layers: null # the layers that have no sliding window: a list of indices, or n for every nth layer
sliding_rotary_base: null # another `rotary_base` for the layers with a window. `rotary_scaling` then leaves those layers out
attention_scale: null # the factor on the attention scores. `null` is `1 / sqrt(head_width)`
norm: rms # `rms` for RMSNorm, `layer` for LayerNorm, or your own class, named by `model.norm._target_`
norm_eps: 1.0e-5 # the epsilon of the norms
post_norm: false # normalise after each residual sum, as the original Transformer does. There is then no final norm
branch_norms: before # where the norms of attention and the MLP stand: `before` each, `after` it (on its output, before the sum), or `both`
qk_norm: false # RMSNorm on the queries and keys: `true` for each head alone, or `all_heads` for all heads together
zero_centered_gains: false # store each RMSNorm weight as its gain minus one, as Gemma does
activation: swiglu # the MLP's activation: `swiglu`, `geglu`, `gelu` (the tanh form), `gelu_exact`, `relu` or `squared_relu`
bias: false # whether the linear layers have biases: `true`, `false`, or `qkv` for those three projections only. The head never has a bias
tie_embeddings: false # share one matrix between the token embedding and the head
scale_embeddings: false # multiply the embeddings by `sqrt(width)`
layer_order: null # the blocks in the order in which they run, such as `[0,1,2,1,2,3]`. A repeated block shares its weights. `null` runs each block once
logit_cap: null # soft-caps the logits, which become `cap * tanh(logits / cap)`
causal: true # `false` lets each token see its whole document, for an objective that hides the targets
dropout: 0.0 # the dropout rate on the embeddings, and on the output of each attention and MLP
attention_dropout: 0.0 # the dropout rate on the attention weights
init_std: 0.02 # the standard deviation of the initial matrices. For the last projection of each attention and MLP, it is divided by the root of twice the number of blocks that run
zero_init_outputs: false # start the last projection of each attention and MLP at zero
base_width: null # the width at which you tuned the learning rates. lmexp then scales the model so that the same rates suit this width
base_layers: null # the number of layers at which you tuned the learning rates, so that they suit this depth
base_final_gain: null # the initial gain of the final norm at `base_width`. `null` is 4
# key attention: your own attention, named by `model.attention._target_`
# key mlp: your own MLP, named by `model.mlp._target_`
# key block: your own block, named by `model.block._target_`
# key embedding: your own embedding, named by `model.embedding._target_`
# key head: your own head, named by `model.head._target_`
