_target_: lmexp.quantize.Fp8
recipe: rowwise # or rowwise_with_gw_hp, which finds the weights' gradients in float
