"""Sequences that stay whole, such as conversations: store them, and pack them into rows."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lmexp.contracts import Dataset, Row, Tokenizer
from lmexp.data.cache import Entry, digest
from lmexp.data.rows import Rows, whole_row
from lmexp.data.sources.base import held_out
from lmexp.data.tokenizers.encoding import ProgressBar


def write_sequences(sequences: Iterable[tuple[np.ndarray, np.ndarray]], folder: Path) -> dict[str, Any]:
    """Store each sequence's ids and loss mask."""
    hasher, largest = xxhash.xxh3_128(), 0
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in ("tokens", "learnt", "index")]
        progress = stack.enter_context(ProgressBar(" rows"))
        for ids, loss_mask in sequences:
            first_target = 1 + int(loss_mask[1:].argmax()) if loss_mask[1:].any() else len(ids)
            arrays: list[np.ndarray] = [ids.astype(np.uint32), loss_mask, np.array([len(ids), first_target], np.int64)]
            for file, array in zip(files, arrays, strict=True):
                file.write(array.tobytes())
                hasher.update(array.tobytes())
            largest = max(largest, int(ids.max(initial=0)))
            progress.update()
    return {"digest": hasher.hexdigest(), "largest_id": largest}


class StoredSequences:
    """What `write_sequences` wrote."""

    def __init__(self, entry: Entry) -> None:
        self.summary = entry.summary
        self.tokens, self.loss_mask = entry.array("tokens", np.uint32), entry.array("learnt", bool)
        self.lengths, self.first_targets = entry.array("index", np.int64)[:].reshape(-1, 2).T
        self.starts = np.cumsum(self.lengths) - self.lengths

    def read(self, index: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(self.starts[index], self.starts[index] + min(self.lengths[index], limit))
        return self.tokens[span], self.loss_mask[span]

    def documents(self, index: int, limit: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Those of one item, which a row never parts."""
        return [self.read(index, limit)]

    def learnable(self, limit: int) -> np.ndarray:
        """Whether each sequence has a target among its first `limit` tokens."""
        return self.first_targets < np.minimum(self.lengths, limit)


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """A row for each length: longest first, into the fullest row that has room."""
    rows, count = np.empty(len(lengths), np.int64), 0
    rows_by_room: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # sorted; those that some row has
    for index in np.argsort(-lengths, kind="stable"):
        length = int(lengths[index])
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place]
        if not rows_by_room[room - length]:
            bisect.insort(rooms, room - length)
        rows_by_room[room - length].append(row)
        rows[index] = row
    return rows


class PackedSequences(Rows):
    """The chosen sequences, each cut to `limit` tokens: packed, or one to a row."""

    def __init__(self, store: StoredSequences, chosen: np.ndarray, seq_len: int, limit: int, pack: bool) -> None:
        self.store, self.seq_len, self.limit = store, seq_len, limit
        lengths = np.minimum(store.lengths[chosen], seq_len)
        rows = best_fit(lengths, seq_len) if pack else np.arange(len(chosen))
        self.members = chosen[np.argsort(rows, kind="stable")]
        self.edges = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        self.tokens = int(lengths.sum())
        self.fingerprint = digest(
            [store.summary["digest"], xxhash.xxh3_128_hexdigest(chosen.tobytes())] if len(chosen) else None
        )

    def __len__(self) -> int:
        return len(self.edges) - 1

    def row(self, index: int) -> Row:
        members = self.members[self.edges[index] : self.edges[index + 1]]
        return whole_row(
            [each for member in members for each in self.store.documents(member, self.limit)], self.seq_len
        )


def sequence_dataset(
    chosen: Sequence[tuple[StoredSequences, np.ndarray]],
    val_fraction: float,
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    limit: int,
    pack: bool,
    statistics: dict[str, Any],
    warnings: Sequence[str],
) -> Dataset:
    """`chosen` has the sequences that train, then those that validate unless `val_fraction` picks them."""
    if len(chosen) == 1:
        [(store, indices)] = chosen
        cut = len(indices) - held_out(len(indices), val_fraction, least=1)
        chosen = [(store, indices[:cut]), (store, indices[cut:])]
    train, validation = (PackedSequences(store, indices, seq_len, limit, pack) for store, indices in chosen)
    return Dataset(
        train=train,
        validation=validation,
        tokenizer=tokenizer,
        seq_len=seq_len,
        isolated=pack,
        has_common_prefixes=True,
        largest_id=max(store.summary["largest_id"] for store, _ in chosen),
        fingerprints={"train": train.fingerprint, "validation": validation.fingerprint},
        rows_per_epoch=len(train),
        tokens_per_epoch=train.tokens,
        statistics={
            "train_tokens": train.tokens,
            "validation_tokens": validation.tokens,
            "padding_fraction": round(1 - train.tokens / (len(train) * seq_len), 4),
            **statistics,
        },
        warnings=tuple(warnings),
    )
