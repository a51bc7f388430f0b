_target_: dynamic_tanh.NormFreeBlock
