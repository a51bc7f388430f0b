"""How long a row must be for whole examples, such as conversations, and what to say of those that are left out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lmexp.data.limits import SeqLen

MULTIPLE = 64  # so that context and sequence parallelism can slice a row, and the layout need not choose its length
LONGEST_WITHOUT_CONTEXT = 2**15  # for a model that has no limit
OUTLIER = 8  # times the median


@dataclass(kw_only=True)
class SizedRows:
    seq_len: SeqLen | Literal["auto"] | None = 1024
    hold_out_first: bool | None = None  # or else `val_fraction` is of the examples that fit
    find_context: Callable[[], int | None] | None = None  # the model's, which is slow to find

    def context(self) -> int | None:
        return self.find_context() if self.find_context else None

    def row_length(self, lengths: np.ndarray, truncates: bool = False) -> int:
        if self.seq_len != "auto":
            return self.seq_len or int(lengths.max())
        limit = self.context() or LONGEST_WITHOUT_CONTEXT
        taken = lengths[truncates | (lengths <= limit)]
        return min(_rounded(taken.max()), limit) if len(taken) else limit

    def usual_length(self, lengths: np.ndarray, seq_len: int) -> int:
        """All but the outliers are packed to it, or a single one would leave an epoch only a few rows."""
        if self.seq_len != "auto":
            return seq_len
        return min(_rounded(lengths[lengths <= OUTLIER * np.quantile(lengths, 0.5, method="lower")].max()), seq_len)

    def overlong_note(self, what: str, lengths: np.ndarray, count: int, seq_len: int) -> list[str]:
        if not count:
            return []
        longest, context = int(lengths.max()), self.context()
        fix = f"To keep all of them whole, set data.seq_len={longest}."
        if context and longest > context:
            most = int(lengths[lengths <= context].max(initial=0))
            fix = f"The longest has {longest:,} tokens, and the model's context is {context:,}: " + (
                f"set data.seq_len={most} to keep all but {(lengths > context).sum():,} whole."
                if most > seq_len
                else "split them, or choose a model with a longer context."
            )
        return [f"{what} data.seq_len={seq_len}: {share(count, len(lengths))}. {fix}"]


def share(count: int, total: int) -> str:
    percent = 100 * count / total
    return f"{count:,} of {total:,} ({percent:.{2 if percent < 99 else 4}g}%)"


def _rounded(length: int) -> int:
    return int(length + -length % MULTIPLE)
