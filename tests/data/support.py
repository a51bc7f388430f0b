import itertools
import json
import sysconfig
from pathlib import Path

from hypothesis import settings

from lmexp.contracts import IGNORED, Cursor, Share
from lmexp.data.order import read_steps

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_documents(path, texts):
    return write_lines(path, [{"text": text} for text in texts])


def joined(rows):
    """The tokens that consecutive rows of text were cut from."""
    return [int(rows[0].input_ids[0]), *(int(id_) for row in rows for id_ in row.targets[: row.tokens])]


def plain(rows):
    return [(row.input_ids.tolist(), row.targets.tolist(), row.positions.tolist(), row.tokens) for row in rows]


def target_text(tokenizer, row):
    """Each unbroken run of targets, decoded."""
    runs = itertools.groupby(row.targets.tolist(), lambda id_: id_ != IGNORED)
    return [tokenizer.decode(list(ids)) for is_target, ids in runs if is_target]


def read_on_ranks(train, steps, *, batch_size, ranks=1, cursor=None, seed=0):
    """The rows of some steps in their global order, and the cursor as a checkpoint would store it."""
    readers = [read_steps(train, cursor or Cursor(), batch_size, Share(rank, ranks), seed) for rank in range(ranks)]
    rows = []
    for _ in range(steps):
        shares, cursors = zip(*map(next, readers), strict=True)
        rows += itertools.chain.from_iterable(zip(*shares, strict=True))
        shards = {name: state for one in cursors for name, state in one.shards.items()}
        assert all(one.shards.items() <= shards.items() for one in cursors), "ranks disagree about a shard"
        cursor = Cursor(cursors[0].rows, json.loads(json.dumps(shards)))
    return plain(rows), cursor


def sample_text():
    return Path(sysconfig.get_path("stdlib"), "textwrap.py").read_text() + "assistant user: naïve 日本語\n"
