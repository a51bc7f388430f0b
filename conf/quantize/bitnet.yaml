# BitNet: ternary weights and int8 activations in the forward pass.
_target_: lmexp.quantize.BitNet
head: false
input_norms: false # give each projection an RMSNorm of its own, in place of the block's two norms. It cannot be used with pretrained weights
