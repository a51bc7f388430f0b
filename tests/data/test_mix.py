import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmexp.config import compose
from lmexp.config.setup import resolve_setup
from lmexp.contracts import Cursor
from lmexp.data import Bytes, Chat, Mix, Text
from lmexp.data.forking import Parent, cursor_of_fork
from lmexp.data.sources.mix import OWN_STATE, Proportions
from lmexp.errors import UserError
from lmexp.run.resolving import resolve_data, unread_dataset
from tests.data.support import plain, read_on_ranks, seeded, write_documents, write_lines
from tests.experiments import assert_identical


@pytest.fixture
def sources(tmp_path):
    chats = [{"prompt": "q", "completion": str(number)} for number in range(20)]
    return {
        "cached": Text(path=write_documents(tmp_path / "a.jsonl", [f"aaaa{number}" for number in range(99)])),
        "streamed": Text(
            path=write_documents(tmp_path / "b.jsonl", [f"bbbb{number}" for number in range(99)]),
            streaming=True,
            shards=3,
            shuffle_buffer=4,
        ),
        "chat": Chat(path=write_lines(tmp_path / "c.jsonl", chats)),
    }


def source_of(row):
    return "chat" if max(row[0]) > 256 else "cached" if ord("a") in row[0] else "streamed"


def test_a_mix_keeps_its_weights_on_any_ranks_and_through_a_resume(sources):
    mix = Mix(sources=sources, weights={"cached": 0.5, "streamed": 0.3, "chat": 0.2}, seq_len=32)
    dataset = mix.load(Bytes())
    expected, _ = read_on_ranks(dataset.train, 25, batch_size=4)
    assert Counter(map(source_of, expected)) == {"cached": 50, "streamed": 30, "chat": 20}
    assert set(map(source_of, expected[::2])) == set(map(source_of, expected[1::2])) == set(sources)
    assert set(map(source_of, plain(dataset.validation))) == set(sources)
    assert dataset.isolated and dataset.tokenizer.vocab_size == 259

    again, rows, cursor = mix.load(dataset.tokenizer), [], None
    for steps, ranks in [(1, 2), (9, 4), (15, 1)]:
        more, cursor = read_on_ranks(again.train, steps, batch_size=4, ranks=ranks, cursor=cursor)
        rows += more
    assert rows == expected
    assert again.fingerprints == dataset.fingerprints


@seeded
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=5))
def test_each_source_is_read_without_gaps_and_close_to_its_share(weights):
    mixed = Proportions({str(name): weight for name, weight in enumerate(weights)})
    counts = Counter()
    for count in range(200):
        name, before = mixed.origin(count)
        assert before == counts[name]
        assert Counter(mixed.given(count)) == counts
        counts[name] += 1
    for name, weight in enumerate(weights):
        assert abs(counts[str(name)] - 200 * weight / sum(weights)) < len(weights)


def test_a_mix_that_cannot_work_is_refused(sources):
    with pytest.raises(UserError, match="no sources"):
        Mix(sources={}).load(Bytes())
    with pytest.raises(UserError, match="each source once"):
        Mix(sources=sources, weights={"chat": 1}).load(Bytes())
    other = Chat(path=sources["chat"].path, template="instructlab")
    with pytest.raises(UserError, match="one chat template"):
        Mix(sources=sources | {"other": other}).load(Bytes())


def test_a_length_that_the_mix_replaces_is_reported(sources):
    sources["cached"].seq_len = 64
    warnings = Mix(sources=sources, seq_len=32).load(Bytes()).warnings
    assert [each for each in warnings if "seq_len" in each] == [
        "cached: the mix's data.seq_len=32 replaces its own 64."
    ]


@pytest.mark.parametrize("lengths", [(256, 256), (256, 128), (32, 32), (200, 300)])
def test_by_default_a_mix_has_the_longest_length_that_a_source_sets(sources, lengths):
    own = {f"text{at}": replace(sources["cached"], seq_len=length) for at, length in enumerate(lengths)}
    dataset = Mix(sources=own, seq_len="auto").load(Bytes())
    assert {each.seq_len for each in (dataset, *dataset.sources.values())} == {max(lengths)}
    assert any("replaces its own 200" in each for each in dataset.warnings) == (200 in lengths)


def test_an_error_names_the_sources_own_key(sources, tmp_path):
    with pytest.raises(UserError, match=r"^data\.sources\.web\.path: there is no file at data\.txt"):
        Mix(sources=sources | {"web": Text(path="data.txt")}).load(Bytes())
    with pytest.raises(
        UserError, match=r"^data\.sources\.chat\.path .* over data\.seq_len=2: 20 of 20 .* set data\.seq_len=24\."
    ):
        Mix(sources=sources, seq_len=2).load(Bytes())
    web = Text(path=write_documents(tmp_path / "w.jsonl", ["fine", 5]), val_fraction=0, streaming=True)
    with pytest.raises(UserError, match=r"(?s)w\.jsonl:2: .* data\.sources\.web\.max_bad_rows"):
        read_on_ranks(Mix(sources={"web": web}).load(Bytes()).train, 1, batch_size=4)


def by_source(rows):
    """The order within a step is shuffled, so these are read a row to a step."""
    return {name: [row for row in rows if source_of(row) == name] for name in ("cached", "streamed", "chat")}


def fork(sources, parent, weights, changed_keys=("data.weights.cached",), steps=40):
    """The fork's rows and notes, and the fork as a parent."""
    dataset = Mix(sources={name: sources[name] for name in weights}, weights=weights, seq_len=32).load(Bytes())
    fingerprint, cursor, notes = dataset.fingerprints["train"], None, []
    if parent:
        cursor, notes = cursor_of_fork(parent, dataset.train, fingerprint, changed_keys)
    rows, cursor = read_on_ranks(dataset.train, steps // 2, batch_size=1, cursor=cursor)
    more, cursor = read_on_ranks(dataset.train, steps // 2, batch_size=1, cursor=cursor)
    return (
        rows + more,
        notes,
        Parent(cursor, {"sources": {name: {} for name in weights}, "weights": weights}, fingerprint),
    )


@pytest.mark.parametrize("first_release", [False, True])
def test_each_source_keeps_its_place_under_new_weights(sources, first_release):
    unbroken = by_source(fork(sources, None, {"cached": 1, "streamed": 1, "chat": 1}, steps=300)[0])
    rows, _, parent = fork(sources, None, {"cached": 0.7, "streamed": 0.3})
    if first_release:
        del parent.cursor.shards[OWN_STATE]
    for weights in ({"cached": 1, "streamed": 6, "chat": 1}, {"cached": 2, "chat": 3}):
        more, notes, parent = fork(sources, parent, weights)
        assert Counter(map(source_of, more)) == {name: 40 * weights[name] / sum(weights.values()) for name in weights}
        assert notes == []
        rows += more
    for name, own in by_source(rows).items():
        assert own == unbroken[name][: len(own)]


def test_only_what_has_changed_starts_again_and_says_so(sources):
    weights = {"cached": 1, "streamed": 1}
    unbroken = by_source(fork(sources, None, weights, steps=80)[0])
    _, _, parent = fork(sources, None, weights)
    rows, notes, _ = fork(sources, parent, weights, ["optimizer.lr"])
    assert (by_source(rows)["streamed"], notes) == (unbroken["streamed"][20:], [])

    write_documents(Path(sources["streamed"].path), [f"bbbb{number}!" for number in range(99)])
    rows, notes, _ = fork(sources, parent, weights, [])
    assert by_source(rows)["cached"] == unbroken["cached"][20:]
    assert by_source(rows)["streamed"] == by_source(fork(sources, None, weights)[0])["streamed"]
    assert notes == ["This fork reads data.sources.streamed from its start again, since its contents have changed."]
    train = Mix(sources=sources).load(Bytes()).train
    assert cursor_of_fork(parent, train, "", ["seed"])[0] == Cursor()


def test_a_fork_skips_a_bad_row_in_place_or_says_that_mended_data_starts_again(lmexp, small):
    texts = [f"document {number:06}" for number in range(99)]
    write_documents(lmexp.folder / "a.jsonl", [*texts[:20], 5, *texts[20:]])
    stream = ["data.path=a.jsonl", "data.streaming=true", "data.shards=1", "data.shuffle_buffer=1", "train.steps=5"]
    lmexp(*small, *stream, "run.dir=parent", status=2)
    assert "from its start" not in lmexp("fork", "parent", "data.max_bad_rows=1", "run.dir=skipping").output
    lmexp(*small, *stream, "data.max_bad_rows=1", "run.dir=whole")
    assert_identical(lmexp.folder / "skipping", lmexp.folder / "whole")
    lmexp("resume", shutil.copytree(lmexp.folder / "parent", lmexp.folder / "resumed"), "data.max_bad_rows=1")
    assert_identical(lmexp.folder / "resumed", lmexp.folder / "whole")
    write_documents(lmexp.folder / "a.jsonl", texts)
    assert lmexp("fork", "parent", "run.dir=mended").output.count("reads data from its start again") == 1


def test_a_plan_that_reads_no_data_takes_the_runs_length(tmp_path):
    np.arange(4000, dtype=np.uint16).clip(max=255).tofile(path := tmp_path / "ids.bin")
    source = ["+data@data.sources.ids=tokens", f"data.sources.ids.path={path}", "data.sources.ids.dtype=uint16"]
    config = resolve_setup(compose(["data=mix", *source])).config
    assert unread_dataset(config).seq_len == resolve_data(config)[1].seq_len


def test_sources_in_another_order_validate_otherwise(tmp_path):
    """A limit in rows reaches only the first."""
    one, other = (Text(path=write_documents(tmp_path / f"{word}.jsonl", [word * 99] * 9)) for word in "xy")
    mixes = Mix(sources={"a": one, "b": other}), Mix(sources={"a": other, "b": one})
    assert len({mix.load(Bytes()).validates_on for mix in mixes}) == 2
