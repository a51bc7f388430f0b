# A mixture of experts, each model.mlp_width wide.
_target_: lmexp.models.MoE
experts: 8
top_k: 2 # experts for each token
renormalize: auto # make their weights add up to 1; auto is true unless top_k is 1
balance: row # row, previous_step, bias or none
balance_weight: 0.01 # of the loss under row and previous_step
