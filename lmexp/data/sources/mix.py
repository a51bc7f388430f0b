"""`data=mix`: rows from several sources, in given proportions."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from lmexp.contracts import (
    Cursor,
    Dataset,
    DataSource,
    Row,
    RowStream,
    Share,
    Tokenizer,
    derive_seed,
    resolved_config_of,
)
from lmexp.data.cache import digest
from lmexp.data.order import Stages, check_stages, row_at, shuffled, value_at
from lmexp.data.rows import JoinedRows, SeqLen
from lmexp.data.sources.base import Transformed
from lmexp.data.sources.chat import Chat
from lmexp.data.tokenizers.bpe import Sample, sample_of, spread
from lmexp.data.tokenizers.options import needs_alphabet
from lmexp.data.tokenizers.vocabulary import Vocabulary
from lmexp.errors import UserError

OWN_STATE = "."
"""In a cursor, beside the streams' states: each source's `fingerprints`, and its `offsets` from what `weights` give."""
Weight = Annotated[float, Field(ge=0, le=10**15)]  # a source's count of tokens may serve
Step = Annotated[int, Field(gt=0, le=10**12)]
SHARED_KEYS = ("seq_len", "isolate_documents", "streaming", "find_context", "transform", "val_transform")
TEXT_LENGTH = 128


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

    def rows_by(self, last: int, cursor: Cursor, step: int, rows_through: Callable[[int], int]) -> dict[str, int]:
        """From each source by step `last`, for a run that is at `cursor` after `step`."""
        rows = rows_taken(cursor, self.proportions.weights)
        for start, end in itertools.pairwise([step, *(end for end in self.phase_ends if step < end < last), last]):
            more = self.at_step(start + 1).proportions.given(rows_through(end) - rows_through(start))
            rows = {name: rows.get(name, 0) + count for name, count in more.items()}
        return rows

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


class Phase(TypedDict):
    until: Step
    weights: dict[str, Weight]  # a source that is left out gives no rows


@dataclass(kw_only=True)
class Mix(Transformed):
    """`weights` are shares of the rows, by the names in `sources`; without them the shares are equal."""

    sources: dict[str, Any]
    weights: dict[str, Weight] | None = None
    phases: list[Phase] | None = None  # other weights, for the first steps
    seq_len: SeqLen | Literal["auto"] = 128
    isolate_documents: bool | None = None
    streaming: bool | None = None
    find_context: Callable[[], int | None] | None = None

    def load(self, tokenizer: Tokenizer) -> Dataset:
        proportions = Proportions(self._checked_weights())
        weights = proportions.weights
        if needs_alphabet(tokenizer):
            raise UserError("The sources of a mix share one alphabet: set tokenizer.alphabet.")
        sources = {name: self._with_shared_keys(name) for name in weights}
        seq_len, usual = self._lengths(sources, tokenizer, self.asked_length())
        warnings = [
            f"{name}: the mix's data.seq_len={usual} replaces its own {own}."
            for name in weights
            if (own := _chosen_length(self.sources[name])) not in (None, usual)
        ]
        sources = {
            name: replace(source, seq_len=usual) if _is_auto(source) and not _sizes_itself(source) else source
            for name, source in sources.items()
        }
        datasets = self._load_all(sources, tokenizer)
        self.resolved_config = {"sources": {name: resolved_config_of(source) for name, source in sources.items()}}
        if other := [name for name, dataset in datasets.items() if dataset.kind != "text"]:
            raise UserError(f"A mix cannot hold data.sources.{other[0]}: give pairs or prompts as a list in data.path.")
        if other := [name for name in sources if datasets[name].seq_len != usual and not _is_auto(sources[name])]:
            raise UserError(f"data.sources.{other[0]} must have rows of data.seq_len={usual}.")
        fingerprints = {name: dataset.fingerprints["train"] for name, dataset in datasets.items()}
        if usual not in (self.seq_len, TEXT_LENGTH):  # no key shows a fork that text is cut elsewhere now
            fingerprints |= {
                name: digest([fingerprints[name], usual]) for name in sources if not _is_auto(sources[name])
            }
        warnings += [
            f"{name}: {self._with_keys_of(name, warning)}"
            for name, dataset in datasets.items()
            for warning in dataset.warnings
        ]
        shares = {name: round(weight / proportions.total, 6) for name, weight in weights.items()}
        return Dataset(
            train=MixedRows(
                {name: dataset.train for name, dataset in datasets.items()},
                proportions,
                fingerprints,
                self._error_of,
                self.phases or (),
            ),
            validation=JoinedRows([dataset.validation for dataset in datasets.values()]),
            tokenizer=next(iter(datasets.values())).tokenizer,
            seq_len=seq_len,
            usual_len=usual if usual < seq_len else None,
            sources=datasets,
            refusals=tuple(
                str(self._error_of(name, UserError(text))) for name, each in datasets.items() for text in each.refusals
            ),
            chat=any(dataset.chat for dataset in datasets.values()),
            isolated=any(dataset.isolated for dataset in datasets.values()),
            largest_id=max(dataset.largest_id for dataset in datasets.values()),
            fingerprints={
                split: digest([dataset.fingerprints[split] for dataset in datasets.values()])
                for split in ("train", "validation")
            },
            statistics={
                name: {"share_of_rows": shares[name], "rows_per_epoch": dataset.rows_per_epoch} | dataset.statistics
                for name, dataset in datasets.items()
            },
            warnings=tuple(warnings),
        )

    def training_text(self, chars: int) -> Sample:
        """A source may fill its share of `chars`, which is the mean of its shares in the phases and after them."""
        every = [self._checked_weights(), *(phase["weights"] for phase in self.phases or ())]
        keys, texts = {}, {}
        for name in sorted(self.sources):
            own = int(chars * sum(each.get(name, 0) / sum(each.values()) for each in every) / len(every))
            with self._naming(name):
                key, text = sample_of(self._with_shared_keys(name), own)
            keys[name], texts[name] = (key, own), spread(text, own)

        def joined() -> Iterator[str]:
            for name, text in texts.items():
                with self._naming(name):
                    yield from text

        return keys, joined()

    def asked_length(self) -> int:
        """What `seq_len=auto` comes to, unless conversations need more."""
        return max(filter(None, map(_chosen_length, self.sources.values())), default=TEXT_LENGTH)

    def _lengths(self, sources: dict[str, Any], tokenizer: Tokenizer, asked: int) -> tuple[int, int]:
        """Of the longest row, and of the usual one, to which text is cut."""
        if self.seq_len != "auto":
            return self.seq_len, self.seq_len
        if not (sizing := {name: source for name, source in sources.items() if _sizes_itself(source)}):
            return asked, asked
        chats = self._load_all(sizing, tokenizer).values()
        least = min(asked, (self.find_context and self.find_context()) or asked)
        usual = max(least, *(each.usual_len or each.seq_len for each in chats))
        return max(usual, *(each.seq_len for each in chats)), usual

    def _checked_weights(self) -> dict[str, float]:
        if not self.sources:
            raise UserError("data=mix has no sources. Add each as in `+data@data.sources.web=text`.")
        if other := [name for name, source in self.sources.items() if not isinstance(source, DataSource)]:
            raise UserError(f"data.sources.{other[0]} is not a data source: it needs a _target_.")
        weights = self.weights or dict.fromkeys(self.sources, 1.0)
        if weights.keys() != self.sources.keys():
            raise UserError(f"data.weights must name each source once: {', '.join(self.sources)}.")
        self._check_phases(weights)
        return weights

    def _check_phases(self, final: dict[str, float]) -> None:
        check_stages(self.phases or (), "data.phases")
        every = [*(phase["weights"] for phase in self.phases or ()), final]
        if unknown := [name for weights in every for name in weights if name not in self.sources]:
            raise UserError(f"data.phases weighs {unknown[0]}, and the sources are {', '.join(self.sources)}.")
        if unused := [name for name in self.sources if not any(weights.get(name) for weights in every)]:
            raise UserError(f"data.weights.{unused[0]} must be greater than 0, unless one of data.phases reads it.")
        if not all(any(weights.values()) for weights in every):
            raise UserError("data.weights and each of data.phases must give some source a weight greater than 0.")
        if nested := [name for name, source in self.sources.items() if isinstance(source, Mix) and source.phases]:
            raise UserError(f"data.sources.{nested[0]} has phases, and only the outermost mix knows the step.")

    def _with_shared_keys(self, name: str) -> Any:
        source = self.sources[name]
        if (self.transform or self.val_transform) and not isinstance(source, Transformed):
            raise UserError(
                f"data.sources.{name} takes no transform: give it to the others, as data.sources.NAME.transform."
            )
        if not is_dataclass(source) or isinstance(source, type):
            return source
        keys = {field.name for field in fields(source)}
        return replace(source, **{key: value for key, value in self._shared().items() if key in keys})

    def _shared(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key in SHARED_KEYS and value is not None}

    def _load_all(self, sources: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Dataset]:
        """All under one tokenizer. Chat may extend it, so chat goes first; what used an older one loads again."""

        def load(name: str) -> Dataset:
            with self._naming(name):
                return sources[name].load(tokenizer)

        datasets = {}
        for name in sorted(sources, key=lambda name: not isinstance(sources[name], Chat)):
            datasets[name] = load(name)
            tokenizer = datasets[name].tokenizer
        templates = {
            each.tokenizer.chat_template for each in datasets.values() if isinstance(each.tokenizer, Vocabulary)
        }
        if len(templates) > 1:
            raise UserError("A model has one chat template: give every chat source of the mix the same `template`.")
        stale = [name for name in sources if datasets[name].tokenizer.fingerprint != tokenizer.fingerprint]
        return {name: load(name) if name in stale else datasets[name] for name in sources}

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise self._error_of(name, error) from None

    def _error_of(self, name: str, error: UserError) -> UserError:
        text = self._with_keys_of(name, str(error))
        return UserError(text if f"data.sources.{name}." in text else f"data.sources.{name}: {text}")

    def _with_keys_of(self, name: str, text: str) -> str:
        """A source speaks of `data.path`, which in a mix is `data.sources.NAME.path`."""
        source = self.sources[name]
        keys = {field.name for field in fields(source)} if is_dataclass(source) else set()
        own = keys - self._shared().keys()
        return re.sub(
            r"(?<![\w./-])data\.(\w+)", lambda key: f"data.sources.{name}.{key[1]}" if key[1] in own else key[0], text
        )


def _chosen_length(source: Any) -> int | None:
    """The `seq_len` that a preset or the user gave the source, and the mix replaces."""
    own = getattr(source, "seq_len", None)
    return own if is_dataclass(source) and isinstance(own, int) and own != getattr(type(source), "seq_len", 0) else None


def _is_auto(source: Any) -> bool:
    return getattr(source, "seq_len", None) == "auto"


def _sizes_itself(source: Any) -> bool:
    return isinstance(source, Chat | Mix)
