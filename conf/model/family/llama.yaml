# Every option of the built-in decoder, at Llama's values. The other families and the presets start from this.
_target_: lmexp.models.Decoder
default_tokenizer: # what tokenizer=auto means; this is Llama 2's vocabulary under Apache-2.0
  name: TinyLlama/TinyLlama_v1.1
  size: 32000
vocab_size: null # the tokenizer's
width: ???
layers: ???
heads: ???
kv_heads: null # as many as heads
head_width: null # width / heads
mlp_width: null # 4 x width; under swiglu 8/3 x width, rounded up to a multiple of 64
positions: rotary # rotary, learned or sinusoidal
context_length: null # no limit; for learned positions, data.seq_len
rotary_base: 10000.0
rotary_scaling: null # such as {type: linear, factor: 2}
norm: rms # rms or layer
norm_eps: 1.0e-5
post_norm: false # normalise after each residual sum, and not before each branch and the head
qk_norm: false
activation: swiglu # swiglu, gelu (the tanh form), gelu_exact, relu or squared_relu
bias: false # true, false or qkv
tie_embeddings: false
dropout: 0.0 # of the embeddings and of each branch's output
attention_dropout: 0.0
init_std: 0.02
zero_init_outputs: false # start each branch's last projection at zero
