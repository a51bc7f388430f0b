# Float weights, with the matrix products in int8.
_target_: lmexp.quantize.Int8Mixed
head: false # quantize the output head too, and not only the linear layers in the blocks
output: true # run the forward product in int8
grad_input: true # run the product that gives the input's gradient in int8
grad_weight: true # run the product that gives the weight's gradient in int8
stochastic: false # round the operands of those products stochastically
