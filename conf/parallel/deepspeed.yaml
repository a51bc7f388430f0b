# DeepSpeed's ZeRO engine.
_target_: lmexp.parallel.DeepSpeed
zero_stage: null # what is sharded: nothing (0), optimizer state (1), gradients too (2), or the weights too (3). `null` follows `config`; with no file it is 2, or 0 for an optimizer that needs whole matrices
offload: null # keep the optimizer state in host memory, and under ZeRO 3 the weights too. `null` follows `config`
config: null # a DeepSpeed JSON file of your own, or its contents as a mapping
