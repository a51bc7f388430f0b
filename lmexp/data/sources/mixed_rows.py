"""The order of a mix's rows, and each source's place in it."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from lmexp.contracts import Cursor, Row, RowStream, Share, derive_seed
from lmexp.data.order import row_at, shuffled
from lmexp.data.schedules import Stages, value_at
from lmexp.errors import UserError

OWN_STATE = "."
"""In a cursor, beside the streams' states: each source's `fingerprints`, and its `offsets` from what `weights` give."""


class Proportions:
    """A source takes the rows at which its due share passes a whole number, and hands on the others."""

    def __init__(self, weights: Mapping[str, float | Fraction]) -> None:
        # By sorted name, so that the order of a config's keys does not change the rows.
        exact = {name: Fraction(str(weights[name])) for name in sorted(weights)}
        scale = math.lcm(*(weight.denominator for weight in exact.values()))
        self.weights = {name: int(weight * scale) for name, weight in exact.items()}
        self.total = sum(self.weights.values())

    def origin(self, count: int) -> tuple[str, int]:
        """Which source gives the row after `count` others, and how many it gave before."""
        rest = self.total
        for name, weight in self.weights.items():
            before = count * weight // rest
            if (count + 1) * weight // rest > before:
                return name, before
            count, rest = count - before, rest - weight
        raise AssertionError("the last source takes every row that reaches it")

    def given(self, count: int) -> dict[str, int]:
        """How many of the first `count` rows each source gives."""
        rows, rest = {}, self.total
        for name, weight in self.weights.items():
            rows[name] = count * weight // max(rest, 1)  # the last sources may have no weight
            count, rest = count - rows[name], rest - weight
        return rows


def rows_taken(cursor: Cursor, weights: Mapping[str, float]) -> dict[str, int]:
    """From each source so far. `weights` are for a cursor that does not name its own."""
    own = cursor.shards.get(OWN_STATE, {})
    due = Proportions(own.get("weights", weights)).given(cursor.rows)
    return {name: rows + own.get("offsets", {}).get(name, 0) for name, rows in due.items()}


@dataclass(frozen=True)
class MixedRows:
    sources: dict[str, Any]  # each a Sequence[Row] or a RowStream
    proportions: Proportions
    fingerprints: dict[str, str]
    explain: Callable[[str, UserError], UserError] = field(repr=False)  # an error of the named source
    phases: Stages = ()

    @property
    def phase_ends(self) -> list[int]:
        return [phase["until"] for phase in self.phases]

    def at_step(self, step: int) -> "MixedRows":
        weights = value_at(self.phases, step, "weights", self.proportions.weights)
        return replace(self, proportions=Proportions(dict.fromkeys(self.sources, 0) | weights), phases=())

    def read(self, cursor: Cursor, batch_size: int, share: Share, seed: int) -> Iterator[tuple[list[Row], Cursor]]:
        taken, due = rows_taken(cursor, self.proportions.weights), self.proportions.given(cursor.rows)
        offsets = Counter({name: taken[name] - due[name] for name in due if taken[name] != due[name]})
        own = {"fingerprints": self.fingerprints, "offsets": dict(offsets), "weights": self.proportions.weights}
        states = cursor.shards | {OWN_STATE: own}
        seeds = {name: derive_seed(seed, name) for name in self.sources}
        streams = {
            name: self.sources[name].read(Cursor(rows, states.get(name, {})), 1, Share(), seeds[name])
            for name, rows in taken.items()
            if isinstance(self.sources[name], RowStream)
        }
        for start in itertools.count(cursor.rows, batch_size):
            origins = [self.proportions.origin(count) for count in range(start, start + batch_size)]
            # Without a shuffle, equal weights would give each rank or replica rows of one source only.
            step_seed = derive_seed(seed, "mix", start)
            mine = [shuffled(index, batch_size, step_seed) for index in range(batch_size)[share.first :: share.stride]]
            rows, wanted = {}, set(mine)
            for index, (name, before) in enumerate(origins):
                try:
                    if name in streams:  # where a row starts depends on all before it, so every rank reads them all
                        [rows[index]], after = next(streams[name])
                        states[name] = after.shards
                    elif index in wanted:
                        rows[index] = row_at(self.sources[name], before + offsets[name], seeds[name])
                except UserError as error:
                    raise self.explain(name, error) from None
            yield [rows[index] for index in mine], Cursor(start + batch_size, dict(states))
