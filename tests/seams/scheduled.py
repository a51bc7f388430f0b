"""Components whose keys a schedule can move, and some whose keys it cannot."""

from functools import partial

import torch
from torch.nn import functional

from lmexp.models import MLP, Attention
from lmexp.objectives import CrossEntropy


class OwnZLoss(CrossEntropy):
    def token_losses(self, logits, targets):
        return super().token_losses(logits, targets)


class Scaled(MLP):
    def __init__(self, config, gain=1, shift=0.0):
        super().__init__(config)
        self.per_layer = gain / config.layers
        self.register_buffer("shift", torch.tensor(float(shift)))

    def forward(self, hidden):
        return self.per_layer * super().forward(hidden) + self.shift


class ByMask(Attention):
    """It reads the window inside the compiled block."""

    def attend(self, hidden, context):
        q, k, v = self.qkv(hidden, context)
        mixed = functional.scaled_dot_product_attention(q, k, v, context.visible, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)


class Stuck(MLP):
    def __init__(self, config, std=0.02, temperature=1.0, base=2.0, slope=0.1, lost=1.0, a=1.0, b=1.0):
        super().__init__(config)
        self.std, self.temperature, self.base, self.slope = std, temperature, base, slope
        self.draw()
        self.sharpness, self.product = 1 / temperature, a * b
        self.register_buffer("powers", base ** -torch.arange(config.width))
        self.activation = partial(functional.leaky_relu, negative_slope=slope)

    def draw(self):
        torch.nn.init.normal_(self.up.weight, std=self.std)

    def forward(self, hidden):
        return super().forward(hidden * self.sharpness) * self.powers * self.product


class Heavy(torch.optim.Optimizer):
    """SGD with momentum, which it keeps outside its groups, and as the share of a new gradient."""

    def __init__(self, params, lr=0.1, momentum=0.9):
        super().__init__(params, {"lr": lr})
        self.share = 1 - momentum

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                total = self.state[weight].setdefault("total", torch.zeros_like(weight))
                weight.sub_(total.mul_(1 - self.share).add_(weight.grad), alpha=group["lr"])
