# Needs optimizer=adamw_bf16_sr, adamw_8bit or adamw_4bit.
_target_: lmexp.quantize.Int8Weights
head: false
activations: float # or int8 per token, rounded to `nearest` or `stochastic`
