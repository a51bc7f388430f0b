"""Replies that the training model writes itself, as rows to train on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from lmexp.contracts import Batch, Row, Sampling, SavedState, Share, derive_seed
from lmexp.data import PromptRow, collate, whole_row
from lmexp.monitors import Statistic
from lmexp.objectives.base import Policy
from lmexp.objectives.turns import Episode, Turns

if TYPE_CHECKING:
    from torch import Tensor

NewTokens = Annotated[int, Field(gt=0, le=131_072)]
Columns = dict[str, np.ndarray]
"""What is known of some replies, each with an entry for each reply: the fields of a `Row`, and more."""


class Rollout(Row):
    known: Mapping[str, np.ndarray]


def roll_out(
    policy: Policy,
    prompts: Sequence[PromptRow],
    step: int,
    samples: int,
    max_tokens: int,
    temperature: float,
    turns: Turns | None = None,
    write: Callable | None = None,
) -> tuple[list[Episode], Columns]:
    """`samples` replies to each of this rank's prompts. They depend on the prompt's place in the step."""
    share, seq_len = policy.strategy.share, policy.dataset.seq_len
    episodes = [
        Episode(row, derive_seed(policy.seed, step, share.first + index * share.stride, each))
        for index, row in enumerate(prompts)
        for each in range(samples)
    ]
    sampling = Sampling(max_tokens, temperature=temperature, top_k=None, window=seq_len)
    (turns or Turns()).play(policy, episodes, sampling, write)
    joined = [(each.row.prompt + each.ids, [False] * each.row.tokens + each.is_sampled) for each in episodes]
    rows = [whole_row([(np.array(ids), np.array(is_target))], seq_len) for ids, is_target in joined]
    columns = {name: np.array(each) for name, each in zip(Row._fields, zip(*rows, strict=True), strict=True)}
    columns["start"] = np.array([each.row.tokens for each in episodes])
    columns["length"] = np.array([sum(each.is_sampled) for each in episodes])
    columns["cut_short"] = np.array([not each.stopped for each in episodes])
    return episodes, columns


def as_batch(policy: Policy, columns: Columns) -> Batch:
    rows = []
    for index, tokens in enumerate(columns["tokens"].tolist()):
        known = {name: each[index] for name, each in columns.items()}
        rows.append(Rollout(known["input_ids"], known["targets"], known["positions"], tokens))
        rows[-1].known = known
    batch = collate(rows, isolated=policy.dataset.isolated, length=policy.dataset.seq_len)
    return replace(batch, usual_len=policy.strategy.length_for(max(row.tokens for row in rows)))


def means_of(columns: Columns, prefix: str) -> dict[str, Any]:
    """Of the values that are not NaN, where there are any."""
    known = {name: each[~np.isnan(each)] for name, each in columns.items()}
    return {prefix + name: Statistic("mean", float(each.sum()), len(each)) for name, each in known.items() if len(each)}


def lengths_of(columns: Columns) -> dict[str, Any]:
    return means_of({name: columns[name] for name in ("length", "cut_short")}, "replies/")


def gathered(columns: Columns, share: Share, samples: int) -> dict[str, Tensor]:
    """A collective: all ranks' columns as `[prompts, samples, ...]`, in the order of one process."""
    import torch

    from lmexp.ranks import from_all_ranks

    by_share = [each for _, each in sorted(dict(from_all_ranks((share.first, columns))).items())]
    # A rank whose reward has failed still has the set before, which needs no more updates.
    if not all(each and each["step"][0] == by_share[0]["step"][0] for each in by_share):
        return {}
    parts = {name: [torch.from_numpy(each[name]).unflatten(0, (-1, samples)) for each in by_share] for name in columns}
    return {name: torch.stack(each, dim=1).flatten(0, 1) for name, each in parts.items()}


def own_share(saved: SavedState, share: Share) -> Columns:
    return {name: saved.read(name)[share.first :: share.stride].flatten(0, 1).numpy() for name in saved.shapes}
