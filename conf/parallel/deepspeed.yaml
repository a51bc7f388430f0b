_target_: lmexp.parallel.DeepSpeed
zero_stage: null # 0 to 3. null: the file's; without one 2, or 0 for an optimizer that needs whole matrices
offload: null # true keeps optimizer state, and under ZeRO 3 the weights, in host memory. null: as the file says
config: null # a DeepSpeed JSON file of your own
