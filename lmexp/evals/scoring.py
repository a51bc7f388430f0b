"""What an eval is given: a way to score any rows, and one to continue any prompts, under any layout."""

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from lmexp.contracts import Generator, Metrics, Prompt, Row, Sampling, Scorer, Strategy, Tokenizer, TokenObjective
from lmexp.data import collate
from lmexp.data.chat.encoding import PromptEncoder
from lmexp.errors import UserError
from lmexp.ranks import from_all_ranks

SHORTEST_ROUNDED = 32
EMPTY_ROW = Row(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int64), tokens=0)
PROMPTS_PER_ROUND = 256  # for each rank. A run can stop only between rounds


def scorer(
    strategy: Strategy,
    *,
    static_length: int | None,
    tokens_per_batch: int,
    between_batches: Callable[[], None],
    round_lengths: bool = False,
    needs_positions: bool = False,
) -> Scorer:
    """Deal rows to the ranks and collect their scores.

    Every rank scores the same number of batches, of the same shapes, so no collective waits for a rank that
    has run out of rows. `between_batches` is called before each one, and may raise to interrupt.
    Rows that differ only in their targets, as the choices A to D of a question do, share one pass.
    """
    import torch
    import torch.distributed as dist

    first, ranks = strategy.share

    def score(rows: Sequence[Row], objective: TokenObjective | None = None) -> np.ndarray:
        lengths, isolated = np.zeros(len(rows), np.int64), needs_positions
        alike, seen = defaultdict[Any, list[int]](list), Counter[Any]()
        for index, row in enumerate(rows):
            lengths[index] = row.tokens
            isolated = isolated or not row.positions[1 : row.tokens].all()
            ids, targets, positions = (xxhash.xxh3_128_digest(each[: row.tokens].tobytes()) for each in row[:3])
            seen[ids, targets, positions] += 1  # a repeat may be meant as another draw
            alike[index if static_length else (ids, positions, seen[ids, targets, positions])].append(index)
        passes = list(alike.values())
        lengths = lengths[[each[0] for each in passes]]
        if static_length is not None:
            lengths[:] = lengths.max(initial=static_length)
        elif round_lengths:  # never beyond the longest row, which may be all that the model takes
            powers_of_two = 2 ** np.ceil(np.log2(lengths.clip(SHORTEST_ROUNDED))).astype(np.int64)
            lengths = powers_of_two.clip(max=lengths.max(initial=0))

        mine: list[int] = []
        losses = []
        for group, height, length in _groups(lengths, ranks, tokens_per_batch, static_length is not None):
            between_batches()
            count, own = max(len(passes[each]) for each in group), [passes[each] for each in group[first::ranks]]
            columns = [[each[column % len(each)] for each in own] for column in range(count)]
            filled = (_filled([rows[index] for index in column], height) for column in columns)
            batch, *others = (collate(each, isolated=isolated, length=length) for each in filled)
            if others:
                batch = replace(batch, targets=torch.stack([each.targets for each in (batch, *others)], dim=2))
            found = strategy.score(batch, objective) if objective else strategy.score(batch)
            losses.append(found[: len(own)].flatten())
            mine += [index for indices in zip(*columns, strict=True) for index in indices]

        scores = torch.zeros(len(rows), dtype=torch.float64)
        if mine:
            scores[mine] = torch.cat(losses).detach().cpu().double()  # the only wait for the device
        if dist.is_initialized():
            dist.all_reduce(scores)
        return scores.numpy()

    return score


def _groups(
    lengths: np.ndarray, ranks: int, tokens_per_batch: int, static: bool
) -> Iterator[tuple[np.ndarray, int, int]]:
    """Indices of the rows that all ranks score at once, with the height and length of each rank's batch."""
    # Longest first: neighbours need little padding, and a lack of memory shows at once.
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        length = max(1, int(lengths[waiting[0]]))
        height = max(1, tokens_per_batch // length)
        group, waiting = waiting[: height * ranks], waiting[height * ranks :]
        yield group, height if static else math.ceil(len(group) / ranks), length


def _filled(rows: list[Row], height: int) -> list[Row]:
    """The rows without their padding, then empty ones up to `height`."""
    unpadded = [Row(ids[:end], targets[:end], positions[:end], end) for ids, targets, positions, end in rows]
    return unpadded + [EMPTY_ROW] * (height - len(rows))


def generator(strategy: Strategy, tokenizer: Tokenizer, between_rounds: Callable[[], None]) -> Generator:
    """Deal prompts to the ranks and collect their replies."""
    from lmexp.models.generate import seeds_for

    (first, ranks), encode = strategy.share, PromptEncoder(tokenizer)

    def generate(prompts: Sequence[Prompt], **options: Any) -> list[str]:
        if isinstance(prompts, str):
            raise UserError("An eval's generate takes a list of prompts, and was given one text.")
        ids, sampling, texts = list(map(encode, prompts)), Sampling(**options), dict[int, str]()
        seeds, order = seeds_for(ids, sampling), sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        for start in range(0, len(ids), PROMPTS_PER_ROUND * ranks):
            between_rounds()
            mine = order[start : start + PROMPTS_PER_ROUND * ranks][first::ranks]
            replies = strategy.generate(
                tokenizer, [ids[each] for each in mine], [seeds[each] for each in mine], sampling
            )
            for part in from_all_ranks({index: reply.text for index, reply in zip(mine, replies, strict=True)}):
                texts |= part
        return [texts[index] for index in range(len(ids))]

    return generate


def run_eval(evaluate: Callable[..., Metrics], score: Scorer, generate: Generator) -> Metrics:
    asks = "generate" in inspect.signature(evaluate).parameters
    return evaluate(score, generate=generate) if asks else evaluate(score)
