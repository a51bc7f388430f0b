"""torch's optimizers under short names, with signatures that a config can be checked against."""

from collections.abc import Iterable
from typing import Annotated, Any

import torch
from pydantic import Field
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

Parameters = Iterable[Any]  # tensors, or groups of them
Rate = Annotated[float, Field(ge=0, le=1e12)]  # far above any that trains; its square still fits in fp32
Momentum = Annotated[float, Field(ge=0, lt=1)]
Betas = tuple[Momentum, Momentum]


def has_fused_kernels(tensor: torch.Tensor) -> bool:
    return tensor.device.type in _get_fused_kernels_supported_devices()


class AdamW(torch.optim.AdamW):
    def __init__(
        self,
        params: Parameters,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.95),
        eps: Rate = 1e-8,
        weight_decay: Rate = 0.1,
        amsgrad: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, amsgrad, fused=fused)


class NAdamW(torch.optim.NAdam):
    """NAdam with decoupled weight decay."""

    def __init__(
        self,
        params: Parameters,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.95),
        eps: Rate = 1e-8,
        weight_decay: Rate = 0.1,
        momentum_decay: Rate = 4e-3,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, momentum_decay, decoupled_weight_decay=True)


class SGD(torch.optim.SGD):
    def __init__(
        self,
        params: Parameters,
        lr: Rate = 0.1,
        momentum: Momentum = 0.0,
        nesterov: bool = False,
        weight_decay: Rate = 0.0,
    ) -> None:
        # torch refuses Nesterov without momentum, which is plain SGD and a natural end of a sweep.
        super().__init__(params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov and momentum > 0)
