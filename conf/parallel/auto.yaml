# One process, or `ddp` where there are several devices. The other native layouts are presets of these keys, which you can combine.
_target_: lmexp.parallel.Mesh
data_parallel: auto # whether the ranks that are left over are data-parallel: `never`, `auto` or `always`. With `always`, a CPU run starts two data-parallel ranks
zero_stage: 0 # what is sharded over the data-parallel ranks: nothing (0), gradients and optimizer state (2), or the weights too (3)
replicate: 1 # the number of copies of the sharded model
stages: 1 # the pipeline's stages: a count, or a list of each stage's blocks, such as `[3,5]`
schedule: 1f1b # the pipeline's schedule: `1f1b` or `gpipe`
tp: 1 # the tensor-parallel ranks, which divide each block's heads and MLP, and the vocabulary
sequence_parallel: false # under `tp`, each rank holds only a slice of the tokens between attention and the MLP
cp: 1 # the context-parallel ranks, which each hold a slice of every row
ep: 1 # the data-parallel ranks among which each layer's experts are divided
offload: false # keep the shards and the optimizer state in host memory
param_dtype: null # the dtype of the gathered weights: `fp32`, `bf16` or `fp16`. `null` is the compute dtype
reduce_dtype: null # the dtype in which gradients are summed over the ranks. `null` is the weights' dtype
