from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmexp.data import Bytes, Chat, Mix, Text
from lmexp.data.mix import MixedRows
from lmexp.errors import UserError
from tests.data.support import plain, read_on_ranks, seeded, write_documents, write_lines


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
    mixed = MixedRows({}, {str(name): Fraction(weight) for name, weight in enumerate(weights)})
    counts = Counter()
    for count in range(200):
        name, before = mixed.origin(count)
        assert before == counts[name]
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
