"""A stack of MLPs, of which each token visits a few. `parallel.ep` divides it among the ranks."""

import torch
from torch import Tensor, nn

from lmexp.models.config import DecoderConfig
from lmexp.models.kernels.grouped import GroupedLinear, Permute, in_recurring_sizes, sorting
from lmexp.models.layers import compute_dtype
from lmexp.models.parts import ACTIVATIONS


class Experts(nn.Module):
    def __init__(self, config: DecoderConfig, count: int, top_k: int) -> None:
        super().__init__()
        self.count, self.top_k, self.activation = count, top_k, ACTIVATIONS[config.activation]
        self.gate = GroupedLinear(count, config.width, config.inner_width) if config.gated else None
        self.up = GroupedLinear(count, config.width, config.inner_width)
        self.down = GroupedLinear(count, config.inner_width, config.width)

    def outputs_of(self, hidden: Tensor, chosen: Tensor) -> Tensor:
        """From each token's `[rows, length, top_k]` experts, their outputs as `[rows, length, top_k, width]`."""
        tokens, assignments = hidden.flatten(0, -2).to(compute_dtype(hidden)), chosen.flatten()
        order, inverse = sorting(assignments)
        counts = assignments.new_zeros(self.count).scatter_add(0, assignments, torch.ones_like(assignments))
        outputs = self(Permute.apply(tokens, order, inverse, chosen.size(-1)), counts)
        return Permute.apply(outputs, inverse, order, 1).view(*chosen.shape, -1)

    def forward(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """`tokens` are sorted by expert."""
        return in_recurring_sizes(self._outputs, tokens, counts)

    def _outputs(self, tokens: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(dim=0, dtype=torch.int32)
        if not self.up.has_kernel(tokens, ends):
            ends = ends.cpu()  # one wait for all the products of both passes
        if self.gate is None:
            return self.down(self.activation(self.up(tokens, ends)), ends)
        return self.down(self.activation(self.gate(tokens, ends)) * self.up(tokens, ends), ends)


def experts_in(model: nn.Module) -> list[Experts]:
    return [layer for layer in model.modules() if isinstance(layer, Experts)]


def active_shares(model: nn.Module) -> dict[Tensor, float]:
    """The experts' weights, each with the share of it that one token uses."""
    return {weight: each.top_k / each.count for each in experts_in(model) for weight in each.parameters()}


def assignments_of(probabilities: Tensor, chosen: Tensor) -> Tensor:
    return torch.zeros_like(probabilities, dtype=torch.int32).scatter_(-1, chosen, 1)


def load_of(assignments: Tensor) -> Tensor:
    """An expert's share of the assignments times the number of experts: 1 if all are even."""
    return assignments * assignments.size(-1) / assignments.sum(dim=-1, keepdim=True).clamp(min=1)
