# Float weights, with the matrix products in FP8.
_target_: lmexp.quantize.Fp8
recipe: rowwise # `rowwise` runs all three products of a layer in FP8. `rowwise_with_gw_hp` finds the weight's gradient in float
experts: false # give the experts of a mixture FP8's rounding too. They then run one by one, which is far slower
# unused: head
