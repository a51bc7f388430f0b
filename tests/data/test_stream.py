import gzip
import json
import random
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmexp.contracts import Cursor, Share
from lmexp.data import Bytes, Chars, Text, parts
from lmexp.data.stream import Bookmark, Shard
from lmexp.errors import UserError
from tests.data.support import joined, read_on_ranks, seeded, write_documents

TEXTS = [f"é{number} " + "x" * random.Random(number).randrange(40) + "\n" for number in range(120)]
SUFFIXES = ["jsonl", "jsonl.gz", "json", "csv", "parquet", "txt", "txt.gz"]


def write(path, texts):
    rows, suffix = [{"text": text} for text in texts], path.name.split(".")[1]
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=7)
        return str(path)
    text = {
        "jsonl": "\n\n".join(map(json.dumps, rows)),
        "json": json.dumps(rows),
        "csv": "text\n" + "".join(f'"{text}"\n' for text in texts),
        "txt": "".join(texts),
    }[suffix]
    data = ("\ufeff" + text.replace("\n", "\r\n")).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return str(path)


@pytest.fixture(params=SUFFIXES)
def files(request, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "TEXT_DOCUMENT_BYTES", 1)  # each line of a text file
    return [
        write(tmp_path / f"{name}.{request.param}", texts) for name, texts in (("a", TEXTS[:90]), ("b", TEXTS[90:]))
    ]


def epoch_of(stream, epoch, seed=0):
    """The documents that the shards read in one epoch."""
    texts = []
    for index in range(stream.shards):
        for bookmark, ids in Shard(stream, index, seed, Bookmark(epoch)).documents:
            if bookmark.epoch > epoch:
                break
            texts.append(bytes(ids[:-1].tolist()).decode())
    return texts


def test_an_interrupted_stream_moves_between_ranks(files):
    def stream():
        return Text(path=files, streaming=True, seq_len=16, shards=4, shuffle_buffer=5).load(Bytes()).train

    expected, end = read_on_ranks(stream(), 80, batch_size=6)
    assert all(Bookmark(*state).epoch > 0 for state in end.shards.values())
    rows, cursor = [], None
    for steps, ranks in [(7, 2), (22, 2), (1, 1), (30, 3), (20, 6)]:
        more, cursor = read_on_ranks(stream(), steps, batch_size=6, ranks=ranks, cursor=cursor)
        rows += more
    assert rows == expected
    assert cursor == end


def test_each_document_trains_once_an_epoch_or_validates(files):
    dataset = Text(path=files, streaming=True, shards=5, shuffle_buffer=8, val_fraction=0.1).load(Bytes())
    held = dataset.tokenizer.decode(joined(dataset.validation)).split("<|endoftext|>")[:-1]
    first, second, other_seed = (
        epoch_of(dataset.train, 0),
        epoch_of(dataset.train, 1),
        epoch_of(dataset.train, 0, seed=1),
    )
    assert sorted(first + held) == sorted(second + held) == sorted(TEXTS)
    assert 6 <= len(held) <= 18
    assert len({tuple(first), tuple(second), tuple(other_seed), tuple(sorted(first, key=TEXTS.index))}) == 4


@seeded
@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), *(st.integers(1, top) for top in (9, 6, 4, 4, 3, 9)))
def test_rows_depend_on_neither_ranks_nor_interruptions(lengths, seq_len, shards, buffer, ranks, rows_per_rank, stop):
    with tempfile.TemporaryDirectory() as folder:
        texts = [chr(65 + number) * length for number, length in enumerate(lengths)]
        path = write_documents(Path(folder, "a.jsonl"), texts)
        source = Text(path=path, streaming=True, val_fraction=0, seq_len=seq_len, shards=shards, shuffle_buffer=buffer)
        stream, batch_size = source.load(Bytes()).train, ranks * rows_per_rank
        expected, _ = read_on_ranks(stream, 10, batch_size=batch_size)
        first, cursor = read_on_ranks(stream, stop, batch_size=batch_size, ranks=ranks)
        assert first + read_on_ranks(stream, 10 - stop, batch_size=batch_size, cursor=cursor)[0] == expected
        assert sorted(epoch_of(stream, 0)) == texts
        # A shard's rows follow each other without a gap: they spell whole documents.
        spelled = Bytes().decode([expected[0][0][0], *(id_ for row in expected[::shards] for id_ in row[1])])
        assert set(spelled.split("<|endoftext|>")[:-1]) <= set(texts)


def test_a_rank_reads_only_its_shards_and_a_resume_only_one_buffer(tmp_path, monkeypatch):
    path = write_documents(tmp_path / "a.jsonl", TEXTS * 20)
    stream = Text(path=path, streaming=True, seq_len=16, shards=4, shuffle_buffer=5).load(Bytes()).train
    _, cursor = read_on_ranks(stream, 500, batch_size=4)
    parsed, parse_line = [], parts.parse_line
    monkeypatch.setattr(parts, "parse_line", lambda *line: parsed.append(line) or parse_line(*line))
    _, after = next(stream.read(cursor, 4, Share(1, 2), seed=0))
    assert set(after.shards) == {"1", "3"}
    assert 0 < len(parsed) <= 2 * 2 * 5


def test_empty_documents_are_counted(tmp_path, capsys):
    path = write_documents(tmp_path / "a.jsonl", ["", None, "text"])
    stream = Text(path=path, streaming=True, seq_len=3, shards=1, val_fraction=0).load(Bytes()).train
    next(stream.read(Cursor(), 1, Share(), seed=0))
    assert "so far: 2." in capsys.readouterr().err


def test_the_fingerprint_follows_the_contents(tmp_path):
    paths = [
        write_documents(tmp_path / f"{name}.jsonl", texts)
        for name, texts in zip("abc", (TEXTS, TEXTS, TEXTS[::-1]), strict=True)
    ]
    first, moved, changed = (Text(path=path, streaming=True).load(Bytes()).fingerprints for path in paths)
    assert first == moved
    assert first["train"] != changed["train"]


def test_what_cannot_stream_is_refused(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", ["only one"])
    with pytest.raises(UserError, match=r"tokenizer\.alphabet"):
        Text(path=path, streaming=True).load(Chars())
    with pytest.raises(UserError, match=r"data\.val_fraction"):
        Text(path=path, streaming=True).load(Bytes())
