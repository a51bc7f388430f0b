_target_: lmexp.quantize.BitNet
head: false
input_norms: false # an RMSNorm in each projection instead of the block's two; not for pretrained weights
