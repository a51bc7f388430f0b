"""Parts, an objective and a monitor, written as the manual says. `reference.py` has the same in plain torch."""

import torch
from torch import nn
from torch.nn import functional

from lmexp.models import MLP, Attention, Block
from lmexp.monitors import Monitor, mean, minimum


class GatedAttention(Attention):
    def __init__(self, config):
        super().__init__(config)
        self.gate = nn.Linear(config.width, config.query_width, bias=False)
        self.gate.weight.data.mul_(10)

    def forward(self, hidden, context):
        return self.out(self.attend(hidden, context) * self.gate(hidden).sigmoid())

    def tensor_parallel_plan(self, ranks):
        return super().tensor_parallel_plan(ranks) | {"gate": "column"}


class SparseMLP(nn.Module):
    """Has no plan, so it runs whole."""

    def __init__(self, config, penalty: float):
        super().__init__()
        self.penalty = penalty
        self.first, self.second = nn.Linear(config.width, 20), nn.Linear(20, config.width, bias=False)
        nn.init.eye_(self.first.weight)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, hidden):
        inner = self.first(hidden).relu()
        values = {"sparsity": self.penalty * inner.mean(-1), "peak": inner.amax(-1).detach()}
        return self.gain * self.second(inner), values


def mlp(config, layer_index, penalty: float = 0.5):
    return MLP(config) if layer_index == 1 else SparseMLP(config, penalty)


class ScaledBlock(Block):
    def __init__(self, config):
        super().__init__(config)
        self.scale = nn.Parameter(torch.linspace(0.5, 1.5, config.width))

    def forward(self, hidden, context):
        hidden = super().forward(hidden, context) * self.scale
        return hidden, {"size": 0.1 * hidden.square().mean(-1)}


class Tanh(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.alpha, self.weight = nn.Parameter(torch.full((1,), 8.0)), nn.Parameter(torch.ones(width))

    def forward(self, hidden):
        return self.weight * torch.tanh(self.alpha * hidden)


class Smoothed:
    def token_losses(self, logits, targets):
        right = (logits.argmax(-1) == targets).float()
        return {
            "loss": functional.cross_entropy(logits, targets, label_smoothing=0.1, reduction="none"),
            "right": right,
        }


class Signs(Monitor):
    def weight(self, name, weight, update):
        return {"positive": mean(weight > 0), "least": minimum(weight)}


class SeesEverything(Attention):
    def forward(self, hidden, context):
        mixed = functional.scaled_dot_product_attention(*self.qkv(hidden, context), enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class SeesOtherDocuments(Attention):
    def forward(self, hidden, context):
        mixed = functional.scaled_dot_product_attention(*self.qkv(hidden, context), is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class RunningMean(nn.Module):
    """An attention from scratch, behind a gate that starts closed."""

    def __init__(self, config, careless: bool = False):
        super().__init__()
        self.careless, self.value = careless, nn.Linear(config.width, config.width)
        nn.init.zeros_(self.value.weight)

    def forward(self, hidden, context):
        weights = context.visible[:, 0].to(hidden.dtype)
        weights = weights.mT if self.careless else weights
        return weights / weights.sum(-1, keepdim=True) @ self.value(hidden)
