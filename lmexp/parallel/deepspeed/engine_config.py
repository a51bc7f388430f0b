"""Write DeepSpeed's config from ours, and say which values a user's file has to agree with."""

import sys
from typing import Any

import torch
from pydantic import ValidationError

from lmexp.dotted_keys import nest
from lmexp.errors import UserError
from lmexp.parallel.deepspeed.config_file import ConfigFile, Expected
from lmexp.parallel.deepspeed.file_keys import ZERO
from lmexp.parallel.deepspeed.library import load_deepspeed
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.spec import PRECISIONS, TrainSpec


def expected_values(spec: TrainSpec, dims: ParallelDims) -> dict[str, Expected]:
    """What our config makes of the keys that a file may also set."""
    precision = "precision=" + next(name for name, kind in PRECISIONS.items() if kind == spec.precision)
    batch = f"train.batch_size={spec.global_batch_size}"
    micro_batch = f"train.micro_batch_size={dims.micro_batch_size}"
    expected = {
        "train_batch_size": Expected(spec.global_batch_size, batch),
        "train_micro_batch_size_per_gpu": Expected(dims.micro_batch_size, micro_batch),
        "gradient_accumulation_steps": Expected(
            dims.micro_batches, f"{batch} on {dims.dp_size} data-parallel rank(s) with {micro_batch}"
        ),
        "gradient_clipping": Expected(float(spec.clip_norm or 0), f"train.clip_norm={spec.clip_norm or 'null'}"),
        "bf16.enabled": Expected(spec.precision.compute == torch.bfloat16, precision),
        "fp16.enabled": Expected(spec.precision.compute == torch.float16, precision),
        ZERO + "stage": Expected(dims.zero_stage, f"parallel.zero_stage={dims.zero_stage}"),
    }
    for name in ("lr", "weight_decay", "eps", "momentum", "betas"):
        if (value := spec.optimizer.keywords.get(name)) is not None:
            value = list(value) if name == "betas" else float(value)
            expected[f"optimizer.params.{name}"] = Expected(value, f"optimizer.{name}={value}")
            if name == "lr":
                expected["scheduler.params.warmup_max_lr"] = expected["optimizer.params.lr"]
    return expected


def engine_config(spec: TrainSpec, dims: ParallelDims, file: ConfigFile, offloaded: list[str]) -> dict[str, Any]:
    """The config that DeepSpeed is started with. Call it while the model is still whole."""
    overlaps = len(dims.stages) == 1  # the pipeline engine cannot
    settings = _buffer_sizes(spec) | {ZERO + "overlap_comm": overlaps} | file.tuning()
    settings |= {
        "train_batch_size": spec.global_batch_size,
        "train_micro_batch_size_per_gpu": dims.micro_batch_size,
        "gradient_accumulation_steps": dims.micro_batches,
        "gradient_clipping": 0.0,  # the strategy clips, as under every layout
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers.throughput.enabled": False,  # it waits for the device
        ZERO + "stage": dims.zero_stage,
        ZERO + "sub_group_size": sys.maxsize,  # or ZeRO 3 would step the optimizer once for each part
    }
    settings |= dict.fromkeys(offloaded, "cpu")
    # Mixed precision is autocast over fp32 weights, as under every layout, so DeepSpeed sees an fp32 model.
    if spec.precision.weights == torch.bfloat16:
        settings.setdefault("communication_data_type", "bf16")
        if dims.zero_stage:
            switches = ("enabled", "bf16_master_weights_and_grads", "bf16_optimizer_states")
            settings |= {f"bf16.{switch}": True for switch in switches}
            settings["data_types.keep_in_fp32_modules"] = []
    config = nest(settings)
    for section in ("offload_optimizer", "offload_param"):
        if f"{ZERO}{section}.device" not in offloaded:
            config["zero_optimization"].pop(section, None)
    return config


def validate(config: dict[str, Any], file: ConfigFile, device_type: str) -> None:
    """Let DeepSpeed judge the file's values before launch, rather than in every worker."""
    deepspeed = load_deepspeed(device_type)
    try:  # without the batch size, which it would check against this process's own world size
        deepspeed.DeepSpeedConfig({key: value for key, value in config.items() if key != "train_batch_size"})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UserError(f"{file.name} has {key} = {first['input']!r}: {first['msg']}.") from None
    except (AssertionError, ValueError) as error:
        raise UserError(f"DeepSpeed refuses {file.name}: {error}") from None


def _buffer_sizes(spec: TrainSpec) -> dict[str, Any]:
    """In elements, sized to one block. DeepSpeed's defaults keep a billion weights gathered under ZeRO 3."""
    model = spec.model
    blocks = [sum(weight.numel() for weight in each.parameters()) for each in model.block_modules()]
    block, others = max(blocks), sum(weight.numel() for weight in model.parameters()) - sum(blocks)
    vector = max((weight.numel() for weight in model.parameters() if weight.ndim < 2), default=0)
    return {
        ZERO + "reduce_bucket_size": block,
        ZERO + "stage3_prefetch_bucket_size": block,
        ZERO + "stage3_max_live_parameters": others + 2 * block,  # or prefetching runs ahead without end
        ZERO + "stage3_max_reuse_distance": 0,
        ZERO + "stage3_param_persistence_threshold": vector,
    }
