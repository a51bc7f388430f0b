_target_: lmexp.parallel.DeepSpeedPipeline
stages: 2 # a count, or the blocks of each stage
zero_stage: null # 0 or 1. null: the file's; without one 1, or 0 for an optimizer that needs whole matrices
offload: null # true keeps optimizer state in host memory. null: as the file says
config: null # a DeepSpeed JSON file of your own
