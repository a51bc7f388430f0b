"""Loss on the validation split."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from lmexp.contracts import IGNORED, Dataset, Metrics, Row, Scorer
from lmexp.data.rows import JoinedRows


def perplexity_of(loss_nats: float) -> float:
    """Infinite, rather than an error, for a model that has diverged."""
    with np.errstate(over="ignore"):
        return float(np.exp(loss_nats))


class Loss:
    """Loss, perplexity and bits per byte over the validation split, or over its start.

    With `limit_alike`, `limit` counts examples or stretches of text, of each source of a mix alike. Otherwise it
    counts rows.
    """

    def __init__(
        self,
        dataset: Dataset,
        limit: Annotated[int, Field(gt=0, le=10**12)] | None = None,
        limit_alike: bool | None = None,
    ) -> None:
        self.dataset = dataset
        parts = [source.validation for source in dataset.sources.values()] or [dataset.validation]
        if limit and limit_alike:
            parts = list(JoinedRows(parts).first(limit).parts)
        self.ends = [
            min(end, limit) if limit and not limit_alike else end for end in itertools.accumulate(map(len, parts))
        ]
        joined = JoinedRows(parts)
        self.rows: Sequence[Row] = joined[: self.ends[-1]] if self.ends[-1] < len(joined) else joined

    def __call__(self, score: Scorer) -> Metrics:
        byte_lengths = self.dataset.tokenizer.byte_lengths()
        # Token files may hold ids from another tokenizer, whose bytes are unknown.
        knows_bytes = self.dataset.largest_id < len(byte_lengths)
        counts, byte_count = np.zeros(len(self.rows), np.int64), 0
        for index, row in enumerate(self.rows):
            targets = row.targets[row.targets != IGNORED]
            counts[index] = len(targets)
            if knows_bytes:
                byte_count += int(byte_lengths[targets].sum())
        if not counts.any():
            return {}

        nats = score(self.rows)
        loss = float(nats.sum() / counts.sum())
        metrics = {"val/loss": loss, "val/perplexity": perplexity_of(loss)}
        if byte_count:
            metrics["val/bits_per_byte"] = float(nats.sum()) / math.log(2) / byte_count
        for name, (start, stop) in zip(self.dataset.sources, itertools.pairwise([0, *self.ends]), strict=False):
            if count := counts[start:stop].sum():
                metrics[f"val/{name}/loss"] = float(nats[start:stop].sum() / count)
        return metrics
