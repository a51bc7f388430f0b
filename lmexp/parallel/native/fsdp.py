"""Cut a meta model along the shard axis, with FSDP."""

from typing import cast

from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from lmexp.models import LanguageModel
from lmexp.parallel.groups import ProcessGroups
from lmexp.parallel.native.cpu_collectives import DirectAllGather, DirectReduceScatter
from lmexp.parallel.spec import TrainSpec


def shard_weights(model: LanguageModel, spec: TrainSpec, groups: ProcessGroups) -> None:
    dims, precision = groups.dims, spec.precision
    mesh = groups.mesh["dp_replicate", "dp_shard"] if dims.dp_replicate > 1 else groups.mesh["dp_shard"]
    dtypes = MixedPrecisionPolicy(
        param_dtype=dims.param_dtype or precision.compute,
        reduce_dtype=dims.reduce_dtype or precision.weights,
        cast_forward_inputs=False,  # rotary angles must stay fp32
    )
    offload = CPUOffloadPolicy(pin_memory=spec.hardware.pins_memory) if dims.offload else OffloadPolicy()
    # A stage would gather again for every micro-batch, so it keeps its weights for the step.
    reshard = dims.zero_stage == 3 and len(dims.stages) == 1
    for block in model.block_modules():
        fully_shard(block, mesh=mesh, mp_policy=dtypes, offload_policy=offload, reshard_after_forward=reshard)
    # Embedding and head form one group, as tied weights must. The backward pass needs it first, so it stays.
    fully_shard(model, mesh=mesh, mp_policy=dtypes, offload_policy=offload, reshard_after_forward=False)
    if spec.hardware.device_type == "cpu":
        for module in cast(list[FSDPModule], [model, *model.block_modules()]):
            module.set_custom_all_gather(DirectAllGather())
            module.set_custom_reduce_scatter(DirectReduceScatter())
