# DeepSpeed's pipeline engine. The ranks that are left over are data-parallel.
_target_: lmexp.parallel.DeepSpeedPipeline
stages: 2
zero_stage: null # what is sharded: nothing (0) or optimizer state (1). `null` follows `config`; with no file it is 1, or 0 for an optimizer that needs whole matrices
offload: null # keep the optimizer state in host memory. `null` follows `config`
config: null
