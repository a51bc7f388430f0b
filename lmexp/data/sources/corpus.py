"""A corpus is tokens joined end to end. Make one from files of text, and a data set from one or two."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmexp.contracts import Dataset, Tokenizer
from lmexp.data.cache import FileArray, cached, digest
from lmexp.data.io.documents import BadRows, documents
from lmexp.data.io.files import compression_of, format_of, size_of
from lmexp.data.io.reading import DROPPED, Reading
from lmexp.data.rows import TextRows, boundary_id
from lmexp.data.sources.base import held_out, no_data, share
from lmexp.data.tokenizers.bpe import Sample, is_own_bpe
from lmexp.data.tokenizers.encoding import PIECE_CHARS, Encoder, Workers
from lmexp.data.tokenizers.vocabulary import SEPARATOR
from lmexp.errors import UserError

BLOCK_TOKENS = 2**20


class Corpus(NamedTuple):
    arrays: Sequence[FileArray]
    summary: dict[str, Any]  # tokens, largest_id, digest and, where known, documents, empty_documents and bad_rows
    start: int = 0  # of its tokens that validate


def tokenized(reading: Reading, column: str, encoder: Encoder, max_bad_rows: int = 0) -> Corpus:
    def build(folder: Path, bad_rows: BadRows) -> dict[str, Any]:
        counts, files = Counter[str](), reading.files
        compressed = any(compression_of(file) or format_of(file) == "parquet" for file in files)
        size = None if compressed or reading.transform else sum(map(size_of, files))
        summary = encoder.write((each for _, each in documents(reading, column, counts, bad_rows)), folder, size)
        if not summary["documents"]:
            raise reading.drops_all() if counts[DROPPED] else no_data(files)
        return summary | counts

    return cached_corpus(("text", reading.digest, column), build, encoder, max_bad_rows)


def _first_held(corpus: Corpus, tokenizer: Tokenizer, val_fraction: float) -> int:
    """The first token that validates. A BPE needed the cut before it had tokens, so its fraction is of bytes."""
    total = corpus.summary["tokens"]
    cut = total - held_out(total, val_fraction, least=2)
    if not (is_own_bpe(tokenizer) and val_fraction and "documents" in corpus.summary):
        return cut

    def find(_: Path) -> dict[str, int]:
        [ids], sizes = corpus.arrays, tokenizer.byte_lengths()
        sizes[list(tokenizer.added_tokens)] = [len(each.content.encode()) for each in tokenizer.added_tokens.values()]
        ends = np.cumsum([sizes[ids[at : at + BLOCK_TOKENS]].sum() for at in range(0, total, BLOCK_TOKENS)])
        block = int(np.searchsorted(ends, before := int(ends[-1] * (1 - val_fraction))))
        inside = np.cumsum(sizes[ids[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS]])
        return {"cut": block * BLOCK_TOKENS + int(np.searchsorted(inside - inside[-1] + ends[block], before)) + 1}

    key = "cut in bytes", corpus.summary["digest"], tokenizer.fingerprint, val_fraction
    return int(np.clip(cached(key, find).summary["cut"], 2, total - 2))


def text_before_cut(train: Reading, whole: Reading, column: str, max_bad_rows: int, val_fraction: float) -> Sample:
    """What `train` reads, if the last `val_fraction` of the bytes of `whole` validates. Separators count as spelled."""

    def chunks(reading: Reading) -> Iterator[tuple[int, str]]:
        for number, document in documents(reading, column, Counter(), BadRows(max_bad_rows, quiet=True)):
            yield from ((number, chunk) for chunk in itertools.chain(document, [SEPARATOR]))

    def before_cut() -> Iterator[tuple[int, str]]:
        left = int(sum(len(chunk.encode()) for _, chunk in chunks(whole)) * (1 - val_fraction))
        for number, chunk in chunks(whole):
            yield number, chunk.encode()[:left].decode(errors="ignore")
            if (left := left - len(chunk.encode())) <= 0:
                return

    def texts() -> Iterator[str]:
        found = before_cut() if val_fraction else chunks(train)
        if val_fraction and train is not whole:  # as in `cut_before_transform`
            record = chars = 0
            for number, chunk in found:
                record, chars = number, 0 if whole.transform else len(chunk) + chars * (number == record)
            found = chunks(train._replace(stop=record + bool(chars), last_chars=chars))
        if not (first := next(found, None)):
            raise train.drops_all() if train.transform else no_data(train.files)
        yield from (chunk for _, chunk in itertools.chain([first], found) if chunk != SEPARATOR)

    return (train.digest, column, val_fraction and (val_fraction, whole.checksum)), texts()


def cut_before_transform(
    train: Reading, whole: Reading, column: str, encoder: Encoder, max_bad_rows: int, val_fraction: float
) -> list[Corpus]:
    """The end of `whole` validates, and `train` reads only the records before that."""
    validation = tokenized(whole, column, encoder, max_bad_rows)
    cut = _first_held(validation, encoder.tokenizer, val_fraction)

    def find(_: Path) -> dict[str, int]:
        """The record in which the cut falls, and how many of its characters come before it."""
        numbered = documents(whole, column, Counter(), BadRows(max_bad_rows, quiet=True))
        pieces, left, chars = (piece for number, each in numbered for piece in encoder.pieces(each, number)), cut, 0
        with Workers() as workers:
            for job, encoded in encoder.encoded(pieces, workers, PIECE_CHARS // 2):
                for piece, ids in zip(job, encoded, strict=True):
                    if left < len(ids):
                        before = piece.text.encode()[: encoder.tokenizer.byte_lengths()[ids[:left]].sum()]
                        return {"record": piece.place, "chars": chars + len(before.decode(errors="ignore"))}
                    left, chars = left - len(ids), 0 if piece.last else chars + len(piece.text)
        raise UserError(f"{whole.files[0]} or a file after it changed while it was read.")

    found = cached(("cut", whole.digest, column, encoder.key, cut), find).summary
    chars = 0 if whole.transform else found["chars"]  # a place in transformed text is none in the record
    if not (stop := found["record"] + bool(chars)):
        raise UserError("data.val_fraction cuts the first record, which leaves none to train on. Set data.val_path.")
    train = train._replace(stop=stop, last_chars=chars)
    return [tokenized(train, column, encoder, max_bad_rows), validation._replace(start=cut)]


def cached_corpus(
    key: tuple[Any, ...], build: Callable[[Path, BadRows], dict[str, Any]], encoder: Encoder, max_bad_rows: int
) -> Corpus:
    """An entry serves only a run that may skip as many bad rows as it did."""
    bad_rows = BadRows(max_bad_rows)
    entry = cached(
        (*key, encoder.key),
        lambda folder: build(folder, bad_rows) | {"bad_rows": bad_rows.count},
        still_valid=lambda summary: summary.get("bad_rows", 0) <= max_bad_rows,
    )
    return Corpus([entry.array("tokens", encoder.dtype)], entry.summary)


def corpus_dataset(
    corpora: Sequence[Corpus], val_fraction: float, tokenizer: Tokenizer, seq_len: int, isolate_documents: bool
) -> Dataset:
    """The first corpus trains. The second validates or, if there is none, the end of the first."""
    train, validation, is_apart = corpora[0], corpora[-1], len(corpora) == 2
    cut = _first_held(train, tokenizer, 0 if is_apart else val_fraction)
    spans = range(cut), range(validation.start if is_apart else cut, validation.summary["tokens"])
    boundary = boundary_id(tokenizer, isolate_documents)
    rows = TextRows(train.arrays, spans[0], seq_len, boundary)
    statistics = {"train_tokens": len(spans[0]), "validation_tokens": len(spans[1])}
    left_out = {"empty_documents": "Empty documents", "bad_rows": "Bad rows", DROPPED: "Records that the transform has"}
    for name in ("documents", *left_out):
        if count := sum(corpus.summary.get(name, 0) for corpus in corpora if not corpus.start):
            statistics[name] = count
    read = sum(statistics.get(name, 0) for name in ("documents", *left_out))
    warnings = [
        f"{what} left out: {share(statistics[name], read)}." for name, what in left_out.items() if name in statistics
    ]
    return Dataset(
        train=rows,
        validation=TextRows(validation.arrays, spans[1], seq_len, boundary),
        tokenizer=tokenizer,
        seq_len=seq_len,
        isolated=isolate_documents,
        largest_id=max(corpus.summary["largest_id"] for corpus in corpora),
        fingerprints={
            "train": digest([train.summary["digest"], spans[0].stop]),
            "validation": digest([validation.summary["digest"], spans[1].start] if spans[1] else None),
        },
        rows_per_epoch=len(rows),
        tokens_per_epoch=len(spans[0]) - 1,
        statistics=statistics,
        warnings=tuple(warnings),
    )
