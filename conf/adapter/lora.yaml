_target_: lmexp.adapters.Lora
rank: 16
alpha: 32.0
match: auto # the blocks' linear layers to adapt: all that can be, or patterns such as [q_proj,v_proj]
dropout: 0.0
rslora: false # scale by alpha / sqrt(rank), and not by alpha / rank
base: auto # how the blocks' frozen matrices are held: auto is the compute dtype; or bf16, int8, nf4
base_path: null # where the frozen weights are, if not the model's own; frozen from init_from, and set if they move
