"""What a layout is asked to train, and in which precision."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lmexp.hardware import Hardware
from lmexp.models import LanguageModel


class Precision(NamedTuple):
    weights: torch.dtype
    compute: torch.dtype

    def autocast(self, device: torch.device, cache: bool = True) -> torch.autocast:
        return torch.autocast(device.type, self.compute, enabled=self.compute != self.weights, cache_enabled=cache)


PRECISIONS = {
    "fp32": Precision(torch.float32, torch.float32),
    "bf16_mixed": Precision(torch.float32, torch.bfloat16),
    "bf16": Precision(torch.bfloat16, torch.bfloat16),
    "fp16_mixed": Precision(torch.float32, torch.float16),
}


@dataclass(frozen=True)
class TrainSpec:
    """What a layout is asked to train."""

    model: LanguageModel  # whole, with its parameters on the meta device; starting a strategy uses it up
    initial_weight: Callable[[str], Tensor]  # by canonical name
    optimizer: partial[torch.optim.Optimizer]  # takes parameter groups
    decay_norms_and_biases: bool
    precision: Precision
    hardware: Hardware
    seed: int
    replicas: int
    global_batch_size: int  # rows per step over all ranks and replicas
    micro_batch_size: int | None
    seq_len: int
    isolated: bool  # whether training batches carry positions
    clip_norm: float | None
    compile: bool
    activation_checkpointing: bool
