import json
import multiprocessing
import os
import signal
import time
import tracemalloc

import pytest

from lmexp.data import Bytes, Chars, Chat, Text, Tokens, cache
from lmexp.errors import RunError, UserError
from tests.data.support import joined, plain, write_documents, write_lines

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("LMEXP_CACHE", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache").glob("*/*/tokens"))


@pytest.mark.parametrize("remembered_bytes", [1, 2**25])
def test_what_rebuilds_the_cache(remembered_bytes, entries, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "REMEMBERED_BYTES", remembered_bytes)
    path = tmp_path / "a.txt"
    path.write_text("abc" * 50)
    first = Text(path=str(path)).load(Bytes())
    moved = path.rename(tmp_path / "b.txt")
    assert Text(path=str(moved), seq_len=7).load(Bytes()).fingerprints == first.fingerprints
    assert len(entries()) == 1

    before = moved.stat()
    time.sleep(0.02)  # a file's times move in ticks
    moved.write_text("abd" * 50)
    os.utime(moved, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = Text(path=str(moved), val_fraction=0).load(Bytes())
    assert joined(changed.train) == [*b"abd" * 50, 256]
    assert changed.fingerprints["train"] != first.fingerprints["train"]
    assert joined(Text(path=str(moved)).load(Chars("dba")).train)[:3] == [2, 1, 0]
    assert len(entries()) == 3


def overwrite(path):
    before = path.stat()
    time.sleep(0.02)  # a file's times move in ticks
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


def edit_summary(path):
    manifest = path.with_name("manifest.json")
    manifest.write_text(manifest.read_text().replace('"tokens": 4,', '"tokens": 3,', 1))


def forget_checksum(path):
    """As the first release wrote its entries."""
    manifest = json.loads(path.with_name("manifest.json").read_text())
    path.with_name("manifest.json").write_text(json.dumps({key: manifest[key] for key in ("summary", "sizes")}))


@pytest.mark.parametrize("remembered_bytes", [1, 2**25])
@pytest.mark.parametrize("faults", [[truncate], [overwrite], [edit_summary], [forget_checksum, overwrite]])
def test_a_damaged_entry_is_rebuilt(faults, remembered_bytes, entries, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "REMEMBERED_BYTES", remembered_bytes)
    source = Text(path=write_documents(tmp_path / "a.jsonl", ["abc"]), val_fraction=0)
    source.load(Bytes())
    for fault in faults:
        fault(entries()[0])
    assert joined(source.load(Bytes()).train) == [*b"abc", 256]


def test_an_older_entry_of_conversations_is_not_trusted(entries, tmp_path):
    source = Chat(path=write_lines(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "a"}]), val_fraction=0)
    expected = plain(source.load(Bytes()).train)
    forget_checksum(entries()[0])
    overwrite(entries()[0].with_name("learnt"))
    assert plain(source.load(Bytes()).train) == expected


def test_a_large_entry_is_hashed_only_once_and_an_older_one_is_kept(entries, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "REMEMBERED_BYTES", 1)
    source = Text(path=write_documents(tmp_path / "a.jsonl", ["abc"]), val_fraction=0)
    source.load(Bytes())
    forget_checksum(entries()[0])
    monkeypatch.delattr(cache, "hash_file")
    assert joined(source.load(Bytes()).train) == [*b"abc", 256]


@pytest.mark.parametrize("fault", [truncate, overwrite])
def test_tokens_that_change_during_a_run_are_not_read(fault, entries, tmp_path):
    (tmp_path / "a.bin").write_bytes(b"a\0" * 9000)
    shard = Tokens(path=str(tmp_path / "a.bin")).load(Bytes())
    text = Text(path=write_documents(tmp_path / "a.jsonl", ["a" * 9000])).load(Bytes())
    for dataset, path in ((shard, tmp_path / "a.bin"), (text, entries()[0])):
        os.utime(path, (0, 0))  # as is done to keep a scratch disk from purging it
        assert dataset.train[3].input_ids[0] == ord("a")
        fault(path)
        with pytest.raises(UserError, match=f"{path.name} has changed since the run started"):
            dataset.train[3]


def test_processes_that_ask_together_build_once(tmp_path):
    def build(folder):
        with (tmp_path / "builds").open("a") as log:
            log.write("x")
        time.sleep(0.3)
        return {"value": 7}

    def ask():
        assert cache.cached("key", build).summary == {"value": 7}

    processes = [FORK.Process(target=ask) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert (tmp_path / "builds").read_text() == "x"


def test_a_killed_build_leaves_nothing_that_counts():
    def die(folder):
        (folder / "half").write_text("x")
        os.kill(os.getpid(), signal.SIGKILL)

    process = FORK.Process(target=cache.cached, args=("key", die))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    entry = cache.cached("key", lambda folder: {"whole": True})
    assert entry.summary == {"whole": True}
    assert not list(entry.folder.parent.rglob("half"))


def test_a_cache_that_cannot_be_written_names_the_fix(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(RunError, match="LMEXP_CACHE"):
        cache.cached("key", lambda folder: {})


@pytest.mark.parametrize("name", ["one.txt", "many.jsonl"])
def test_memory_does_not_grow_with_the_file(name, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    path = write_documents(tmp_path / name, ["some words " * 200] * 15_000)
    tracemalloc.start()
    try:
        dataset = Text(path=path).load(Bytes())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert dataset.tokens_per_epoch > 30e6
    assert peak_bytes < 15e6
