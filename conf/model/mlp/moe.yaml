# A mixture of experts in place of each MLP. Each expert is `model.mlp_width` wide.
_target_: lmexp.models.MoE
experts: 8 # the number of experts in each layer
top_k: 2 # the number of experts that each token is routed to
renormalize: auto # make the weights of a token's experts add up to 1. `auto` is `true`, unless `top_k` is 1
balance: row # how the load is kept even: by a loss on each row's load (`row`) or on the last step's (`previous_step`), by DeepSeek-V3's routing `bias`, or `none`
balance_weight: 0.01 # the weight of the balancing loss, under `row` and `previous_step`
