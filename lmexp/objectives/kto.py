"""Kahneman-Tversky optimisation: learn from single replies, each of which is desirable or not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from lmexp.console import warn, warn_once
from lmexp.contracts import IGNORED, Batch, Generator, Logits, Metrics, Row, SavedState, Scorer
from lmexp.data import LabelledRow, collate, whole_row
from lmexp.data.packing import best_fit
from lmexp.objectives.base import STARTING_WEIGHTS, Steps, one_for_each
from lmexp.objectives.pairs import documents_in, rows_of, validation_of
from lmexp.objectives.reference import AgainstReference, key_of

if TYPE_CHECKING:
    from torch import Tensor

Weight = Annotated[float, Field(ge=0, le=1e6)]
LOPSIDED = 1.5  # the paper keeps the two labels' total weights within 4 to 3
Mismatch = tuple[np.ndarray, np.ndarray]  # ids, and the loss mask


@dataclass
class Kto(AgainstReference):
    """A reply's gain is measured from z, the KL estimate: the mean gain of the step's replies after other prompts."""

    beta: Annotated[float, Field(ge=1e-6, le=1e6)] = 0.1
    desirable_weight: Weight | None = None
    undesirable_weight: Weight | None = None

    data_kind = "labelled"
    teacher = STARTING_WEIGHTS  # for the mismatches, which are new in each step
    compares_rows = True
    counts = 1, 1  # of the desirable and the undesirable replies that train

    def reply_loss(self, gain: Tensor, desirable: Tensor) -> Tensor:
        """Of each reply, before its label's weight. `gain` is its log-probability less the reference's, less z."""
        return 1 - (self.beta * gain.where(desirable, -gain)).sigmoid()

    def takes(self, kind: str | None) -> bool:
        return kind in ("labelled", "preference")

    def start(self, saved: SavedState | None) -> None:
        good, bad = (self.policy.dataset.statistics.get(name, 1) for name in ("desirable", "undesirable"))
        if self.policy.leads and self.policy.dataset.train and not (good and bad):
            warn(f"{good:,} replies are desirable and {bad:,} undesirable, so the model has nothing to contrast.")
        self.counts = good, bad
        super().start(saved)

    def _weighed(self, gain: Tensor, desirable: Tensor, counts: tuple[int, int]) -> Tensor:
        """Unbalanced, the model would gain most by moving all replies alike. Balanced, the mean weight stays 1."""
        given = self.desirable_weight, self.undesirable_weight
        if given == (None, None) and max(counts) > LOPSIDED * min(counts) > 0:
            good, bad = (sum(counts) / (2 * each) for each in counts)
        else:
            good, bad = (1.0 if each is None else each for each in given)
        losses = one_for_each(self.reply_loss(gain, desirable), gain, "reply_loss")
        return losses * (good * desirable + bad * ~desirable)

    def steps(self, steps: Steps, done: int) -> Steps:
        from lmexp.ranks import from_all_ranks

        first, stride = self.policy.strategy.share
        for batch, cursor in steps:
            own = {first + index * stride: row for index, row in enumerate(batch.rows)}
            rows = [
                row for _, row in sorted({n: row for part in from_all_ranks(own) for n, row in part.items()}.items())
            ]
            self.labels = labels_of(rows)
            self.kl = self._kl([document for _, _, document in documents_in(rows)])
            yield batch, cursor

    def inputs(self, batch: Batch) -> Mapping[str, Tensor]:
        import torch

        scored = [row for row, own in zip(batch.rows, rows_of(batch), strict=True) if (own.targets != IGNORED).any()]
        desirable = torch.from_numpy(labels_of(scored))
        share = float(self.labels.mean())  # of the step, so that a sum over the replies gives each label's mean
        shares = torch.where(desirable, share, 1 - share)
        return {**super().inputs(batch), "desirable": desirable, "shares": shares, "kl": torch.tensor(self.kl)}

    def losses(
        self,
        logits: Logits,
        rows: Tensor,
        inside: Tensor,
        reference: Tensor,
        desirable: Tensor,
        shares: Tensor,
        kl: Tensor,
    ) -> Mapping[str, Tensor]:
        gain = (logits.log_probabilities()[rows] * inside).sum(dim=1) - reference
        values = {"loss": self._weighed(gain - kl, desirable, self.counts), "kl": kl.expand_as(gain)}
        rewards = self.beta * gain / shares
        if self.labels.any():
            values["rewards/chosen"] = rewards * desirable
        if not self.labels.all():
            values["rewards/rejected"] = rewards * ~desirable
        if self.labels.any() and not self.labels.all():
            values["rewards/margins"] = rewards.where(desirable, -rewards)
        return values

    def validate(self, rows: Sequence[Row], score: Scorer, generate: Generator) -> Metrics:
        import torch

        documents, desirable = [each for _, _, each in documents_in(rows)], torch.from_numpy(labels_of(rows))
        others = [self._held_mismatches[key] for key in map(key_of, documents) if key in self._held_mismatches]
        gains = self._scored(documents + others, score) - self._known_of(documents + others)["reference"]
        gain, kl = gains[: len(documents)], max(float(gains[len(documents) :].sum()) / max(len(others), 1), 0)
        counts = int(desirable.sum()), int((~desirable).sum())  # its own, so that runs on other training data compare
        losses = self._weighed(gain - kl, desirable, counts)
        good, bad = self.beta * gain[desirable], self.beta * gain[~desirable]
        if not isinstance(rows[0], LabelledRow):
            return validation_of(losses, good - bad)
        return {"val/preference_loss": float(losses.mean()), **_ranking_of(good.numpy(), np.sort(bad.numpy()))}

    def _kl(self, documents: list[Row]) -> float:
        """A collective. Every rank packs the whole step's mismatches alike, and scores its share of those rows."""
        from lmexp.ranks import from_all_ranks

        strategy, dataset, (first, stride) = self.policy.strategy, self.policy.dataset, self.policy.strategy.share
        if not (others := list(mismatches(documents, dataset.seq_len).values())):
            warn_once("All of a step's replies have one prompt, so its KL estimate is 0: raise train.batch_size.")
            return 0.0
        lengths, usual = np.array([len(ids) for ids, _ in others]), dataset.usual_len or dataset.seq_len
        length = usual if lengths.max() <= usual else dataset.seq_len
        places = best_fit(lengths, length)
        rows = [whole_row([others[n] for n in np.flatnonzero(places == row)], length) for row in np.unique(places)]
        rows += [rows[0]._replace(targets=np.full(length, IGNORED))] * (-len(rows) % stride)  # to stay in step
        batch = collate(rows[first::stride], isolated=True)
        now, before = (
            strategy.read_tokens(batch, lambda logits: logits.log_probabilities(), at) for at in (False, True)
        )
        sums = dict(from_all_ranks((first, float((now - before).double().sum()))))
        return max(sum(sums.values()) / len(others), 0.0)

    @cached_property
    def _held_mismatches(self) -> dict[int, Row]:
        """By the checksum of the validation document that gives the prompt. Neither packing nor a limit moves them."""
        dataset = self.policy.dataset
        documents = sorted((each for _, _, each in documents_in(dataset.validation)), key=key_of)
        others = mismatches(documents, dataset.seq_len)
        return {key_of(documents[index]): whole_row([each], len(each[0])) for index, each in others.items()}

    def _all(self) -> Iterator[Row]:
        return chain(super()._all(), self._held_mismatches.values())


def labels_of(rows: Iterable[Row]) -> np.ndarray:
    """Of their documents. A pair is a desirable reply and an undesirable one."""
    labels = (
        row.labels if isinstance(row, LabelledRow) else [True, False] * (len(list(documents_in([row]))) // 2)
        for row in rows
    )
    return np.fromiter(chain.from_iterable(labels), bool)


def mismatches(documents: Sequence[Row], limit: int) -> dict[int, Mismatch]:
    """By a document's index: its prompt with the reply to another prompt, cut to `limit` tokens.

    With equal prompts side by side, the replies move on by as many places as any prompt has replies.
    """
    masks = [np.append(False, each.targets[:-1] != IGNORED) for each in documents]
    starts = [int(each.argmax()) for each in masks]
    prompts = [each.input_ids[:start].tobytes() for each, start in zip(documents, starts, strict=True)]
    groups = defaultdict(list)
    for index, prompt in enumerate(prompts):
        groups[prompt].append(index)
    order = [*chain.from_iterable(groups.values())]
    found = {}
    for own, other in zip(order, np.roll(order, max(map(len, groups.values()), default=0)), strict=True):
        if prompts[own] != prompts[other]:  # they are equal only if one prompt has over half of the replies
            asked, replied = slice(starts[own]), slice(starts[other], None)
            ids = np.append(documents[own].input_ids[asked], documents[other].input_ids[replied])
            found[own] = ids[:limit], np.append(masks[own][asked], masks[other][replied])[:limit]
    return found


def _ranking_of(good: np.ndarray, bad: np.ndarray) -> Metrics:
    """Every desirable reply's reward against every undesirable one's, which are sorted. A tie counts half."""
    if not (len(good) and len(bad)):
        return {}
    beaten = (bad.searchsorted(good, "left") + bad.searchsorted(good, "right")).mean() / 2
    return {"val/preference_accuracy": float(beaten / len(bad)), "val/margin": float(good.mean() - bad.mean())}
