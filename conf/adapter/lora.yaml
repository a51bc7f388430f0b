# LoRA: the model is frozen, and a low-rank update to its linear layers trains.
_target_: lmexp.adapters.Lora
rank: 16 # the rank of each update
alpha: 32.0 # the update is multiplied by `alpha / rank`
match: auto # the linear layers to adapt. `auto` takes all that can be adapted in the blocks; or give name patterns, such as `[q_proj,v_proj]`
also_train: null # name patterns of parameters that train whole beside LoRA, such as `[embed_tokens,lm_head]`
per_layer: null # another rank or alpha for some layers, such as `[{match: q_proj, rank: 8, alpha: 16}]`. A layer takes the first rule that matches
dropout: 0.0 # the dropout rate on the update's input
rslora: false # multiply the update by `alpha / sqrt(rank)` instead
base: auto # how the blocks' frozen matrices are stored: `bf16`, `int8` or `nf4` (QLoRA). `auto` is the compute dtype
base_path: null # where the frozen weights are, if they are not the model's own. `init_from` sets this key; change it if the weights move
