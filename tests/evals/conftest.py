import json

import numpy as np
import pytest
import torch

from lmexp.contracts import Share
from lmexp.evals import scorer


class Plain:
    """As much of a strategy as a scorer needs, around a function from ids to logits."""

    share = Share()

    def __init__(self, logits):
        self.logits = logits

    @torch.no_grad()
    def score(self, batch):
        targets = batch.targets.view(*batch.input_ids.shape, -1)
        chosen = self.logits(batch.input_ids).log_softmax(2).gather(2, targets.clamp(min=0))
        return -chosen.where(targets >= 0, 0).view_as(batch.targets).sum(1)


@pytest.fixture(scope="session")
def score_with():
    return lambda logits: scorer(Plain(logits), static_length=None, tokens_per_batch=512, between_batches=lambda: None)


@pytest.fixture
def one_nat_each():
    """A scorer for which every target costs one nat."""
    return lambda rows: np.array([float((row.targets >= 0).sum()) for row in rows])


@pytest.fixture
def write_rows(tmp_path):
    def write(*rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write
