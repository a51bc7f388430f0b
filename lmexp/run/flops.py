"""The model FLOPs of a run."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import nn

from lmexp.models.decoder.experts import active_shares

if TYPE_CHECKING:
    from lmexp.run.parts import Run


def flops_per_token(run: Run) -> float:
    """A frozen matrix costs no product for its gradient, and a teacher a forward pass. Sampling is not counted."""
    linears = [layer.weight for layer in run.model.modules() if isinstance(layer, nn.Linear)]
    shares = active_shares(run.model)
    frozen = sum(weight.numel() * shares.get(weight, 1) for weight in linears if not weight.requires_grad)
    added = sum(map(math.prod, run.saved_shapes.values())) if run.adapter else 0
    length = run.dataset.usual_len or run.seq_len  # one long conversation may have set seq_len
    taught = run.teacher.model.flops_per_token(length) / 3 if run.teacher else 0
    return run.plain_model.flops_per_token(length) - 2 * frozen + 6 * added + taught
