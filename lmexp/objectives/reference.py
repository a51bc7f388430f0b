"""What DPO and KTO share: each reply's summed log-probability, now and under the starting weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

import xxhash

from lmexp.console import say
from lmexp.contracts import Batch, Row, SavedState, Scorer
from lmexp.errors import UserError
from lmexp.objectives.base import Objective
from lmexp.objectives.pairs import documents_in, rows_of

if TYPE_CHECKING:
    from torch import Tensor

DOCUMENTS_AT_ONCE = 4096


class AgainstReference(Objective):
    """The reference is the starting weights. Its scores are found once, and kept by each document's checksum."""

    metric = "val/preference_loss"
    adapter_rate, rate_times_width = 5e-5, 0.002
    dropout = False
    has_reference = True
    is_reference_free = False
    is_at_reference = False  # until the first step
    reference: Mapping[int, float] = {}

    def start(self, saved: SavedState | None) -> None:
        if saved and saved.shapes:
            self.reference = dict(zip(saved.read("keys").tolist(), saved.read("reference").tolist(), strict=True))
        is_known = self.reference and all(key_of(each) in self.reference for each in self._all())
        # Against scores in another precision, rounding would count as gain.
        if self.is_reference_free or (is_known and not self.policy.saved_precision):
            return
        if self.policy.leads:
            say("Scoring every reply under the starting weights, which are the reference.")
        try:
            scores, documents, score = dict[int, float](), self._all(), self.policy.starting_scorer()
        except UserError as error:
            advice = f" To use the reference's stored scores, set precision={self.policy.saved_precision}."
            raise UserError(f"{error}{advice * bool(is_known)}") from None
        while some := list(islice(documents, DOCUMENTS_AT_ONCE)):
            scores |= zip(map(key_of, some), (-score(some)).tolist(), strict=True)
        self.reference, self.is_at_reference = scores, score is self.policy.score

    def state(self) -> Mapping[str, Tensor]:
        import torch

        scores = torch.tensor(list(self.reference.values()), dtype=torch.float64)
        return {"keys": torch.tensor(list(self.reference)), "reference": scores} if self.reference else {}

    def count(self, batch: Batch) -> int:
        self.is_at_reference = False
        return len(list(documents_in(rows_of(batch))))

    def inputs(self, batch: Batch) -> Mapping[str, Tensor]:
        """For each reply: its row, which places of the row are its own, and its reference."""
        import torch

        found = list(documents_in(rows_of(batch)))
        inside = torch.zeros(len(found), batch.targets.size(1), dtype=torch.bool)
        for index, (_, span, _) in enumerate(found):
            inside[index, span] = True
        rows = torch.tensor([row for row, _, _ in found], dtype=torch.int64)
        return {"rows": rows, "inside": inside, **self._known_of([document for _, _, document in found])}

    def _scored(self, documents: list[Row], score: Scorer) -> Tensor:
        """Before training no reply has gained, which scoring again would leave to rounding."""
        import torch

        if self.is_at_reference:
            return self._known_of(documents)["reference"]
        return torch.from_numpy(-score(documents)).float()

    def _known_of(self, documents: list[Row]) -> dict[str, Tensor]:
        import torch

        reference = [0.0 if self.is_reference_free else self.reference[key_of(each)] for each in documents]
        return {"reference": torch.tensor(reference)}

    def _all(self) -> Iterator[Row]:
        dataset = self.policy.dataset
        assert isinstance(dataset.train, Sequence)
        return (document for _, _, document in documents_in(chain(dataset.train, dataset.validation)))


def key_of(document: Row) -> int:
    return xxhash.xxh3_64_intdigest(document.input_ids.tobytes() + document.targets.tobytes()) >> 1
