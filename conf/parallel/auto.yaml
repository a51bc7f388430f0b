# One process, or ddp where there are several. The other native layouts are presets of these keys.
_target_: lmexp.parallel.Mesh
data_parallel: auto # whether ranks left over are data-parallel: never, auto, or always (a CPU then gets two)
zero_stage: 0 # 0 copies everything; 2 shards gradients and optimizer; 3 also the weights
replicate: 1 # copies of the sharded model
stages: 1 # a count, or the blocks of each stage
schedule: 1f1b # or gpipe
tp: 1
sequence_parallel: false # under tp, a rank holds a slice of the tokens between the branches
cp: 1 # ranks that each hold a slice of every row
ep: 1 # data-parallel ranks among which the experts are divided
offload: false # keep shards and optimizer in host memory
param_dtype: null # of the gathered weights: fp32, bf16 or fp16; null is the compute dtype
reduce_dtype: null # of the summed gradients; null is the weights' dtype
