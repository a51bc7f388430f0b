"""The runs that DeepSpeed cannot train as the other layouts do."""

import torch

from lmexp.errors import UserError
from lmexp.optim import is_elementwise
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.traffic import stage_parameters


def check_spec(spec: TrainSpec, zero_stage: int, offloads: bool) -> None:
    if spec.replicas > 1:
        raise UserError(
            "DeepSpeed shares gradients among all its ranks, so it cannot hold "
            f"sync.replicas={spec.replicas}: use sync=none, or parallel=ddp, fsdp or pipeline."
        )
    if spec.model.quantized:
        raise UserError("A quantized model does not run on DeepSpeed: use quantize=none, or parallel=fsdp.")
    if zero_stage and not is_elementwise(spec.optimizer):
        raise UserError(
            f"ZeRO {zero_stage} flattens the parameters, and {optimizer_name(spec)} needs them "
            "whole: use optimizer=adamw. (ZeRO 0 and parallel=fsdp take any optimizer.)"
        )
    if offloads and spec.precision.weights == torch.bfloat16:
        raise UserError("DeepSpeed's offload needs fp32 weights to update: use precision=bf16_mixed.")


def check_stages(spec: TrainSpec, dims: ParallelDims) -> None:
    earlier: set[torch.Tensor] = set()  # a tied weight is trained by the first stage that holds it
    for stage in range(len(dims.stages)):
        trained = {weight for weight in stage_parameters(spec.model, dims, stage) if weight.requires_grad}
        if trained <= earlier:
            raise UserError("DeepSpeed's pipeline needs weights to train on every stage: use parallel=pipeline.")
        earlier |= trained


def optimizer_name(spec: TrainSpec) -> str:
    return getattr(spec.optimizer.func, "__name__", "this optimizer")
