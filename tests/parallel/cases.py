"""The layouts and the models that several files try, as overrides."""

LAYOUTS = {
    "ddp": "parallel=ddp",
    "fsdp": "parallel=fsdp",
    "fsdp_grad_and_optimizer": "parallel=fsdp parallel.zero_stage=2 parallel.offload=true",
    "hsdp": "parallel=hsdp hw.devices=4",
    "tp": "parallel=tp",
    "tp_fsdp": "parallel=fsdp parallel.tp=2",
    "gpipe": "parallel=pipeline parallel.schedule=gpipe parallel.stages=[1,2]",
    "1f1b": "parallel=pipeline parallel.stages=3",
    "pipeline_ddp": "parallel=pipeline hw.devices=4",
    "pipeline_fsdp": "parallel=fsdp parallel.stages=2",
    "pipeline_tp": "parallel=pipeline parallel.tp=2",
    "tp_ddp": "parallel=tp hw.devices=4",
    **{f"zero{stage}": f"parallel=deepspeed parallel.zero_stage={stage}" for stage in range(4)},
    "deepspeed_pipeline": "parallel=deepspeed_pipeline",
    "deepspeed_pipeline_ddp": "parallel=deepspeed_pipeline hw.devices=4",
}

MOE = "model/mlp=moe model.mlp.experts=4 model.mlp.balance_weight=0.5"
MODELS = {
    "row": MOE,
    "previous_step": f"{MOE} model.mlp.balance=previous_step model.qk_norm=all_heads model.tie_embeddings=true",
    "bias": f"{MOE} model.mlp.balance=bias model.mlp.renormalize=false model.activation=gelu",
    "gemma": "model.activation=geglu model.branch_norms=both model.qk_norm=true model.zero_centered_gains=true "
    "model.scale_embeddings=true model.tie_embeddings=true model.sliding_window=5 model.full_attention_layers=2 "
    "model.sliding_rotary_base=50 model.attention_scale=0.5 data.isolate_documents=false",
    "olmo": "model.branch_norms=after model.qk_norm=all_heads objective.z_loss=0.01",
    "gpt2": "model.norm=layer model.bias=true model.positions=learned model.activation=relu "
    "data.isolate_documents=false",
}
