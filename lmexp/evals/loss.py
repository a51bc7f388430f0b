"""Loss on the validation split."""

import math

import numpy as np
from pydantic import PositiveInt

from lmexp.contracts import IGNORED, Dataset, Metrics, Scorer


def perplexity_of(loss_nats: float) -> float:
    """Infinite, rather than an error, for a model that has diverged."""
    with np.errstate(over="ignore"):
        return float(np.exp(loss_nats))


class Loss:
    """Loss, perplexity and bits per byte over the validation split, or over its first `limit` rows."""

    def __init__(self, dataset: Dataset, limit: PositiveInt | None = None) -> None:
        self.dataset = dataset
        self.limit = limit

    def __call__(self, score: Scorer) -> Metrics:
        rows = self.dataset.validation
        if self.limit is not None:
            rows = [rows[index] for index in range(min(self.limit, len(rows)))]

        byte_lengths = self.dataset.tokenizer.byte_lengths()
        # Token files may hold ids from another tokenizer, whose bytes are unknown.
        knows_bytes = self.dataset.largest_id < len(byte_lengths)
        target_count = byte_count = 0
        for row in rows:
            targets = row.targets[row.targets != IGNORED]
            target_count += len(targets)
            if knows_bytes:
                byte_count += int(byte_lengths[targets].sum())
        if not target_count:
            return {}

        nats = float(score(rows).sum())
        metrics = {"val/loss": nats / target_count, "val/perplexity": perplexity_of(nats / target_count)}
        if byte_count:
            metrics["val/bits_per_byte"] = nats / math.log(2) / byte_count
        return metrics
