_target_: lmexp.quantize.Int8Mixed
head: false
# Which of a layer's three products run in int8:
output: true
grad_input: true
grad_weight: true
stochastic: false # rounding of their operands
