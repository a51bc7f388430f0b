# Weights that are stored only in int8. It needs the optimizer `adamw_bf16_sr`, `adamw_8bit` or `adamw_4bit`.
_target_: lmexp.quantize.Int8Weights
head: false
activations: float # `float`; or `nearest` or `stochastic`, which round each token's activations to int8 in that way for the forward product
