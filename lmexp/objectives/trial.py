"""Try an objective on a few made-up tokens, so that it fails before launch."""

from typing import NamedTuple

import torch
from torch import nn

from lmexp.contracts import TokenObjective
from lmexp.errors import UserError
from lmexp.models.auxiliary import TrainingPass
from lmexp.models.kernels.objective import objective_losses
from lmexp.models.meta import seeded


class Findings(NamedTuple):
    names: set[str]  # of the values that it logs
    mixes_tokens: bool  # whether a token's loss depends on the chunk that it is in


def try_objective(objective: TokenObjective, vocab_size: int) -> Findings:
    name = type(objective).__name__
    if not isinstance(objective, TokenObjective):
        raise UserError(f"The objective {name} needs a method token_losses(logits, targets).")
    if isinstance(objective, nn.Module) and list(objective.parameters()):
        raise UserError(f"The objective {name} has parameters, which nothing would train: put them in the model.")
    targets = torch.arange(5) % vocab_size
    with seeded(0), (training := TrainingPass(targets, 1.0, objective)).entered():
        logits = torch.randn(5, vocab_size, requires_grad=True)
        whole, first = (objective_losses(training, logits[:count], targets[:count]) for count in (5, 3))
    if not whole.requires_grad:
        raise UserError(f"The loss of the objective {name} has no gradient: do not detach it from the logits.")
    return Findings(set(training.sums), not torch.allclose(whole[:3], first, rtol=1e-4, atol=1e-6, equal_nan=True))
