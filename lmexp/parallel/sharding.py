"""Cut a meta model along the shard axis, with FSDP."""

from typing import cast

from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from lmexp.models import LanguageModel
from lmexp.parallel.exchanges import DirectAllGather, DirectReduceScatter
from lmexp.parallel.layout import Workload
from lmexp.parallel.ranks import Ranks


def shard_weights(model: LanguageModel, workload: Workload, ranks: Ranks) -> None:
    grid, precision = ranks.grid, workload.precision
    mesh = ranks.mesh["replicate", "shard"] if grid.replicate > 1 else ranks.mesh["shard"]
    dtypes = MixedPrecisionPolicy(
        param_dtype=grid.gather_dtype or precision.compute,
        reduce_dtype=grid.reduce_dtype or precision.weights,
        cast_forward_inputs=False,  # rotary angles must stay fp32
    )
    offload = CPUOffloadPolicy(pin_memory=workload.hardware.pins_memory) if grid.offload else OffloadPolicy()
    # A stage would gather again for every micro-batch, so it keeps its weights for the step.
    reshard = grid.zero_stage == 3 and len(grid.stages) == 1
    for block in model.block_modules():
        fully_shard(block, mesh=mesh, mp_policy=dtypes, offload_policy=offload, reshard_after_forward=reshard)
    # Embedding and head form one group, as tied weights must. The backward pass needs it first, so it stays.
    fully_shard(model, mesh=mesh, mp_policy=dtypes, offload_policy=offload, reshard_after_forward=False)
    if workload.hardware.device_type == "cpu":
        for module in cast(list[FSDPModule], [model, *model.block_modules()]):
            module.set_custom_all_gather(DirectAllGather())
            module.set_custom_reduce_scatter(DirectReduceScatter())
