"""Find validation data that also trains, by its contents.

Both sides are cut into units: whole examples, or the lines of running text. A unit does not depend on the file that
it came from, nor on its place there. Only validation's units are held in memory, and training's are read once.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lmexp.contracts import Dataset, Tokenizer
from lmexp.data.cache import cached
from lmexp.data.io.documents import Document
from lmexp.data.rows import Examples, TextRows
from lmexp.data.streaming.parts import Part, chunks_of, read_part
from lmexp.data.streaming.stream import TextStream
from lmexp.data.tokenizers.encoding import ProgressBar
from lmexp.errors import RunError, UserError

REFUSED_SHARE, NOTED_SHARE = 0.1, 0.03  # parts of one corpus of prose or code share up to 2% by chance
REPEATED_SHARE = 0.3  # within a source. The files of one project share a tenth of their lines
BLOCK, LONG_LINE = 2**16, 256  # tokens
VALIDATION_BLOCKS = 64  # of longer validation text, so many are taken at even distances
STREAM_CHARS, FILE_CHARS = 2**28, 2**22  # that are read of a stream, and at least of each of its files
MIXER = np.uint64(0x9E3779B97F4A7C15)
POWERS = np.cumprod(np.full(2**12, MIXER))
UNKNOWN = "\ufffd"  # as which a part of a character decodes

Units = tuple[np.ndarray, np.ndarray]  # their hashes and their lengths


class Spelling(NamedTuple):
    """For each id, of its text without blanks. A line's hash is a polynomial in its characters, so it is the same
    however the line was tokenized."""

    hashes: np.ndarray
    sizes: np.ndarray
    ends_line: np.ndarray

    @classmethod
    def of(cls, texts: list[str]) -> "Spelling":
        codes = [
            [2**21 + id_] if UNKNOWN in text else [ord(each) for each in text if not each.isspace()][: len(POWERS)]
            for id_, text in enumerate(texts)
        ]
        hashes = [POWERS[: len(each)] @ np.array(each, np.uint64) for each in codes]
        return cls(np.array(hashes), np.array(list(map(len, codes))), np.array(["\n" in text for text in texts]))


def check_fit_to_train(dataset: Dataset) -> list[str]:
    """Refuse data on which no new run should start. Returns notes on an overlap that may be chance."""
    if dataset.refusals:
        raise UserError(dataset.refusals[0])
    sources, notes = dict(_sources(dataset)), []
    for (key, held), (other, trained) in itertools.product(sources.items(), repeat=2):
        if key == other and not held.validates_apart:  # a fair sample of data that repeats itself, so it is allowed
            if not isinstance(held.train, TextStream) and (found := _share(held, held)) >= REPEATED_SHARE:
                notes.append(
                    f"{key}.path repeats itself: {found:.0%} of its validation data also trains, so val/loss is lower "
                    f"than on new text. Remove the duplicates, or set {key}.val_path."
                )
            continue
        if (found := _share(held, trained)) < NOTED_SHARE:
            continue
        whose = "the" if other == "data" else f"{other}'s"
        text = f"{found:.0%} of the validation data{f' of {key}' * (key != 'data')} is also in {whose} training data"
        if found >= REFUSED_SHARE:
            fix = f"Give {key}.val_path other data, or hold out the end of {key}.path with {key}.val_path=null"
            fix += f" {key}.val_split=null"
            if not held.validates_apart:
                fix = f"Take it out of {other}.path, or validate without it: {key}.val_fraction=0"
            raise UserError(f"{text}, so val/loss would be a training loss. {fix}.")
        notes.append(f"{text}, as whole lines or examples.")
    return notes


def share_trained_on(dataset: Dataset, other: Dataset) -> float:
    """The largest share of a source's validation data that is in the other's training data."""
    return max(_share(held, trained) for (_, held), (_, trained) in itertools.product(*map(_sources, (dataset, other))))


def _sources(dataset: Dataset, key: str = "data") -> Iterator[tuple[str, Dataset]]:
    for name, source in dataset.sources.items():
        yield from _sources(source, f"{key}.sources.{name}")
    if not dataset.sources:
        yield key, dataset


def _share(held: Dataset, trained: Dataset) -> float:
    """Of the length of validation's distinct units, so that a header which all documents have counts once."""
    kinds = Examples if isinstance(held.validation, Examples) else (TextRows, TextStream)
    if not (isinstance(held.validation, Examples | TextRows) and isinstance(trained.train, kinds) and held.validation):
        return 0
    is_own = held is trained and not held.validates_apart

    def measure(_: Any = None) -> dict[str, float]:
        hashes, lengths, found = _search(held, trained.train)
        # What a file repeats within itself is no other source's fault.
        if not (held.validates_apart or is_own) and found.any():
            found &= ~np.isin(hashes, (own := _search(held, held.train, like=trained.train))[0][own[2]])
        return {"share": float(lengths[found].sum() / max(lengths.sum(), 1))}

    key = "overlap", held.fingerprints, held.validates_apart, trained.fingerprints["train"], held.tokenizer.fingerprint
    with suppress(RunError):  # a cache that is only for reading
        return cached((*key, is_own), measure).summary["share"]
    return measure()["share"]


def _search(held: Dataset, train: Any, like: Any = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Validation's distinct units, and which of them `train` has. A stream is compared as text, to spare tokenizing."""
    tokenizer, as_text = held.tokenizer, isinstance(train, TextStream) or isinstance(like, TextStream)
    if as_text or isinstance(train, Examples):
        texts = [bytes([byte]).decode(errors="replace") for byte in range(256)]
    else:
        texts = [tokenizer.decode([id_]) if size else "\n" for id_, size in enumerate(tokenizer.byte_lengths())]
    spelling = Spelling.of([*texts, UNKNOWN])

    def units(rows: Any, most_blocks: int | None = None) -> Iterator[Units]:
        if isinstance(rows, Examples):
            each = [(xxhash.xxh3_64_intdigest(ids.astype(np.uint32).tobytes()), len(ids)) for ids in rows.examples()]
            return iter([tuple(np.array(each, np.uint64).T)])
        if isinstance(rows, TextStream):
            return _lines(_as_bytes(_local_text(rows)), spelling)
        starts = rows.span[::BLOCK]
        starts = starts[:: math.ceil(len(starts) / (most_blocks or len(starts)))]
        blocks = (rows.ids(start, start + BLOCK) for start in starts)
        return _lines(_as_bytes(_decoded(blocks, tokenizer)) if as_text else blocks, spelling)

    every = list(units(held.validation, VALIDATION_BLOCKS))
    hashes, first = np.unique(np.concatenate([each for each, _ in every]), return_index=True)
    found = np.zeros(len(hashes), bool)
    with ProgressBar(" lines", title="Comparing with validation") as progress:
        for others, _ in units(train) if len(hashes) else ():
            places = np.searchsorted(hashes, others) % len(hashes)
            found[places[hashes[places] == others]] = True
            progress.update(len(others))
    return hashes, np.concatenate([each for _, each in every])[first], found


def _decoded(blocks: Iterable[np.ndarray], tokenizer: Tokenizer) -> Iterator[str]:
    plain = set(np.flatnonzero(tokenizer.byte_lengths()).tolist())
    for ids in blocks:
        for is_plain, run in itertools.groupby(ids.tolist(), plain.__contains__):
            yield tokenizer.decode(list(run)) if is_plain else "\n"


def _local_text(stream: TextStream) -> Iterator[str]:
    """The start of each file, since a run may read only a little of a stream."""

    def chunks(part: Part) -> Document:
        with suppress(UserError):  # training says what is wrong, if it gets that far
            for _, text in read_part(part, stream.column, 0, stream.transform):
                yield from () if isinstance(text, UserError) else itertools.chain(chunks_of(text), "\n")

    for part in stream.parts:
        left = max(STREAM_CHARS // len(stream.parts), FILE_CHARS)
        for chunk in chunks(part) if part.file in stream.watches else ():
            yield chunk
            if (left := left - len(chunk)) < 0:
                break


def _as_bytes(texts: Iterable[str]) -> Iterator[np.ndarray]:
    block = bytearray()
    for text in texts:
        block += text.encode()
        if len(block) > BLOCK:
            yield np.frombuffer(block, np.uint8)
            block = bytearray()
    yield np.frombuffer(block, np.uint8)


def _lines(blocks: Iterable[np.ndarray], spelling: Spelling) -> Iterator[Units]:
    """A long line is cut after certain triples of tokens, so that a part of it is found too."""
    rest = np.empty(0, np.int64)
    for block in itertools.chain(blocks, [None]):
        ids = rest if block is None else np.concatenate([rest, block.astype(np.int64)])
        values, sizes, ends = (table.take(ids, mode="clip") for table in spelling)
        values += (ids - (len(spelling.sizes) - 1)).clip(0).astype(np.uint64)  # ids of another tokenizer differ too
        triples = (values[:-2] * POWERS[100] + values[1:-1] * POWERS[200] + values[2:] + MIXER) * MIXER
        cuts = 2 + np.flatnonzero(triples < 2**64 // LONG_LINE)
        lines = np.flatnonzero(np.append(True, ends)[:-1])
        cuts = cuts[(cuts - lines[np.searchsorted(lines, cuts, "right") - 1] > LONG_LINE) & (cuts < len(ids) - 1)]
        first = np.sort(np.concatenate([lines, cuts[~ends[cuts]] + 1]))
        lengths, places = np.diff(first, append=len(ids)), np.cumsum(sizes) - sizes
        places -= np.repeat(places[first], lengths)
        hashes, rest = np.add.reduceat(values * POWERS.take(places, mode="wrap"), first), ids[:0]
        hashes[(first > 0) & ~ends[first - 1] & (lengths < LONG_LINE // 2)] = 0  # a short piece may recur by chance
        if block is not None and len(ids) and lengths[-1] < BLOCK:  # the last one goes on in the next block
            rest, hashes[-1] = ids[first[-1] :], 0
        yield hashes[hashes != 0], lengths[hashes != 0]
