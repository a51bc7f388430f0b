"""A model with branches that only some rows take, and an optimizer with settings of its own for each group."""

import torch
from torch import nn

from lmexp.models import StagedModel, meta_parameters
from lmexp.optim import SGD
from tests.parallel.deepspeed.training import (
    VOCABULARY,
    Experiment,
)

WIDTH, STEPS = 8, range(1, 5)
# The branch that each row takes, where 0 is none. Of two ranks one has the even rows, in micro-batches of two.
ROUTES = {
    0: [0, 1, 2, 0, 0, 0, 0, 0],  # in evaluation
    1: [1, 2, 0, 0, 0, 0, 0, 0],  # one each, in the first micro-batch alone
    2: [0, 0, 0, 0, 0, 0, 0, 0],
    3: [0, 0, 0, 0, 0, 0, 0, 2],  # one rank, in its last
    4: [1, 1, 2, 2, 2, 1, 1, 2],
}


class Branches(nn.Module):
    """A row's last position names its branch. None takes the third."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, hidden, routes):
        for route, branch in enumerate(self.branches, 1):
            if (routes == route).any():
                hidden = hidden + branch(hidden) * (routes == route)[:, None, None]
        return hidden


class Embedding(nn.Embedding):
    def __init__(self):
        super().__init__(VOCABULARY, WIDTH)
        self.rare = Branches()

    def forward(self, input_ids, positions):
        return self.rare(super().forward(input_ids), positions[:, -1])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rare = nn.RMSNorm(WIDTH), Branches()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, positions):
        return self.rare(hidden + self.down(self.up(self.norm(hidden)).tanh()), positions[:, -1])


class Head(nn.Linear):
    def forward(self, hidden, targets, per_row):
        logits = super().forward(hidden)
        if targets is None:
            return logits
        losses = nn.functional.cross_entropy(logits.float().mT, targets, reduction="none")
        return losses.sum(1) if per_row else losses.sum()


class Routed(StagedModel):
    vocab_size = VOCABULARY

    def __init__(self):
        super().__init__(Embedding(), [Block() for _ in range(2)], Head(WIDTH, VOCABULARY), WIDTH)

    def initial_weight(self, name, generator):
        return 0.3 * torch.randn(self.get_parameter(name).shape, generator=generator)

    def tensor_parallel_plan(self, ranks):
        return {"up": "column", "down": "row"}


class Skipping(Routed):
    def forward(self, inputs, positions=None, targets=None, per_row=False):
        hidden = self.embedding(inputs, positions)
        for route, block in enumerate(self.block_modules(), 1):
            if (positions[:, -1] != route).all():
                hidden = block(hidden, positions)
        return self.head(hidden, targets, per_row)


class Routing(Experiment):
    kind = Routed

    def model(self):
        with meta_parameters():
            return self.kind()

    def batch(self, step, rows=slice(None), **options):
        batch = super().batch(step, rows, **options)
        batch.positions[:, -1] = torch.tensor(ROUTES[step])[rows]
        return batch


class SkippingBlocks(Routing):
    kind = Skipping


class OwnGroups(SGD):
    """The last group gets a tenth of the rate and its own momentum, and wide matrices a group of their own."""

    def __init__(self, params):
        first, *others, last = params
        wide = first | {"params": [each for each in first["params"] if each.shape == (VOCABULARY, WIDTH)], "lr": 0.5}
        first["params"] = [each for each in first["params"] if each.shape != (VOCABULARY, WIDTH)]
        groups = [first, wide, *others, last | {"lr": 0.03, "momentum": 0.5}]
        super().__init__(groups, lr=0.3, momentum=0.9, weight_decay=0.1)
