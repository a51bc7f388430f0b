"""What becomes of each key of a user's DeepSpeed file. One that is not listed here is refused."""

ZERO = "zero_optimization."

ZERO_3_TUNING = (
    "allgather_sequential",
    "max_live_parameters",
    "max_reuse_distance",
    "model_persistence_threshold",
    "param_persistence_threshold",
    "prefetch_bucket_size",
    "use_all_reduce_for_fetch_params",
)
"""DeepSpeed reads these with or without `stage3_` in front."""

TUNING = {
    "communication_data_type",
    ZERO + "allgather_bucket_size",
    ZERO + "allgather_partitions",
    ZERO + "contiguous_gradients",
    ZERO + "memory_efficient_linear",
    ZERO + "offload_optimizer.pin_memory",
    ZERO + "offload_param.pin_memory",
    ZERO + "overlap_comm",
    ZERO + "parameter_alignment",
    ZERO + "reduce_bucket_size",
    ZERO + "reduce_scatter",
    ZERO + "round_robin_gradients",
    ZERO + "use_multi_rank_bucket_allreduce",
    ZERO + "zero_hpz_partition_size",
    *(f"{ZERO}stage3_{key}" for key in ZERO_3_TUNING),
}
"""These go to DeepSpeed as they are."""

REPLACED = {
    "optimizer": ["optimizer"],
    "schedule": ["scheduler"],
    "precision": ["fp16", "bf16", "data_types"],
    "parallel.stages": ["pipeline"],
    "train.activation_checkpointing": ["activation_checkpointing"],
    "train.log_every": ["steps_per_print", "dump_state", "log_level"],
    "logger": ["tensorboard", "wandb", "comet", "csv_monitor"],
    "profile": ["flops_profiler", "comms_logger", "wall_clock_breakdown", "memory_breakdown", "timers"],
    "checkpoint": ["checkpoint"],
}
"""The part of our config that stands in for each of these sections."""

MOOT_PREFIXES = (
    "aio.",
    "gradient_predivide_factor",
    "prescale_gradients",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    ZERO + "elastic_checkpoint",
    ZERO + "gather_16bit_",
    ZERO + "ignore_unused_parameters",
    ZERO + "leaf_module.",
    ZERO + "load_from_fp32_weights",
    ZERO + "module_granularity_threshold",
    ZERO + "offload_optimizer.buffer_",
    ZERO + "offload_optimizer.nvme_path",
    ZERO + "offload_param.buffer_",
    ZERO + "offload_param.max_in_cpu",
    ZERO + "offload_param.nvme_path",
    ZERO + "stage3_gather_",
    ZERO + "stage3_module_granularity_threshold",
    ZERO + "sub_group_size",
)
"""About what is not in use: DeepSpeed's checkpoints, optimizers, fp16, NVMe and units of gathering and updating."""
