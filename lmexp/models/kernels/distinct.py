"""Tokens that end the same prefix have the same hidden states, so only one of them need go through the layers.

They are the padding, a system prompt, the prompt of a preference pair, and one that is continued several times.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MOST_SIZES = 64  # that their number is rounded up to, since a CPU builds 16-bit kernels for each
MOST_DISTINCT = 0.95  # of all tokens. Above it, the copies around attention cost what the other layers would save


class DistinctTokens(NamedTuple):
    places: Tensor  # of each, in the flattened rows
    owners: Tensor  # `[rows, length]`: which of them stands for each token

    def of(self, rows: Tensor) -> Tensor:
        """From `[rows, length, ...]` to `[1, distinct, ...]`."""
        return rows.flatten(0, 1).index_select(0, self.places)[None]

    def spread(self, distinct: Tensor) -> Tensor:
        """The way back. The gradients of many copies are summed in fp32."""
        exact = distinct[0].float() if distinct.requires_grad and distinct.element_size() < 4 else distinct[0]
        return exact.index_select(0, self.owners.flatten()).to(distinct.dtype).unflatten(0, self.owners.shape)


def distinct_tokens(input_ids: Tensor, positions: Tensor) -> DistinctTokens | None:
    """The nodes of the documents' prefix tree, if they are few enough to be worth it."""
    nodes, places, owners = dict[tuple[int | None, int, int], int](), list[int](), list[int]()
    for row in zip(input_ids.tolist(), positions.expand_as(input_ids).tolist(), strict=True):
        node = None
        for token, position in zip(*row, strict=True):
            node = nodes.setdefault((node if position else None, token, position), len(nodes))
            if node == len(places):
                places.append(len(owners))
            owners.append(node)
    places += [0] * (-len(places) % max(len(owners) // MOST_SIZES, 8))
    if len(places) > MOST_DISTINCT * len(owners):
        return None
    return DistinctTokens(torch.tensor(places), torch.tensor(owners).view_as(input_ids))
