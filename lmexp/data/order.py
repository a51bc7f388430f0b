"""The order of the rows, computed from the seed so that resuming costs nothing at any step."""

import itertools
import sys
from collections.abc import Iterator, Sequence

import xxhash

from lmexp.contracts import Cursor, Phased, Row, RowStream, Share, derive_seed
from lmexp.data.schedules import BatchSizes

FEISTEL_ROUNDS = 8


def shuffled(index: int, size: int, seed: int) -> int:
    """Item `index` of a random permutation of `range(size)`."""
    half_bits = max(2, (size.bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    # A Feistel network permutes a power of four. Repeating it until it lands in range permutes the range.
    while True:
        left, right = index >> half_bits, index & mask
        for round_ in range(FEISTEL_ROUNDS):
            noise = xxhash.xxh3_64_intdigest((right * FEISTEL_ROUNDS + round_).to_bytes(8), seed)
            left, right = right, left ^ (noise & mask)
        index = left << half_bits | right
        if index < size:
            return index


def row_at(rows: Sequence[Row], count: int, seed: int) -> Row:
    """The row that is read after `count` others, with epochs running into each other."""
    epoch, index = divmod(count, len(rows))
    return rows[shuffled(index, len(rows), derive_seed(seed, "order", epoch))]


def read_steps(
    rows: Sequence[Row] | RowStream, cursor: Cursor, batch_size: int, share: Share, seed: int
) -> Iterator[tuple[list[Row], Cursor]]:
    """`RowStream.read`, for indexed rows too."""
    if isinstance(rows, RowStream):
        yield from rows.read(cursor, batch_size, share, seed)
        return
    for start in itertools.count(cursor.rows, batch_size):
        counts = range(start, start + batch_size)[share.first :: share.stride]
        yield [row_at(rows, count, seed) for count in counts], Cursor(start + batch_size)


def read_schedule(
    rows: Sequence[Row] | RowStream, cursor: Cursor, step: int, sizes: BatchSizes, share: Share, seed: int
) -> Iterator[tuple[list[Row], Cursor]]:
    """The steps after `step`. Where the batch size or the phase changes, it reads on as a resumed run would."""
    ends = {*(stage["until"] for stage in sizes.ramp), *(rows.phase_ends if isinstance(rows, Phased) else ())}
    for start, end in itertools.pairwise([step, *sorted(end for end in ends if end > step), sys.maxsize]):
        current = rows.at_step(start + 1) if isinstance(rows, Phased) else rows
        for taken, after in itertools.islice(
            read_steps(current, cursor, sizes.at(start + 1), share, seed), end - start
        ):
            cursor = after
            yield taken, after


def rows_of_step(rows: Sequence[Row] | RowStream, step: int, sizes: BatchSizes, seed: int) -> list[Row]:
    """Steps count from 1. A stream is read from its start to get there."""
    skipped = 0 if isinstance(rows, RowStream) else step - 1
    steps = read_schedule(rows, Cursor(sizes.rows_through(skipped)), skipped, sizes, Share(), seed)
    return next(itertools.islice(steps, step - 1 - skipped, None))[0]
