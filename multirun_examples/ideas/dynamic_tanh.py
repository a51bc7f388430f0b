"""Dynamic tanh (DyT): a block without normalisation, in which a tanh of learned slope takes each norm's place."""

import torch
from torch import Tensor, nn

from lmexp.models import Block, DecoderConfig


class DynamicTanh(nn.Module):
    def __init__(self, width: int, slope: float) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(slope))
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.weight * torch.tanh(self.slope * hidden)


class NormFreeBlock(Block):
    """The slope starts high, since the embeddings start small and nothing scales them up."""

    def __init__(self, config: DecoderConfig, slope: float = 4.0) -> None:
        super().__init__(config)
        self.attention_norm, self.mlp_norm = DynamicTanh(config.width, slope), DynamicTanh(config.width, slope)
