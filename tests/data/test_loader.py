import itertools
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lmexp.contracts import IGNORED, Cursor, Share
from lmexp.data import Bytes, Text, batches, collate
from lmexp.data.order import shuffled
from lmexp.data.rows import TextRows, text_row
from lmexp.errors import UserError
from tests.data.support import read_on_ranks, seeded, write_documents


@seeded
@given(st.integers(2, 150), st.integers(1, 9), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2**40))
def test_each_epoch_trains_on_every_token_once_on_any_ranks(tokens, seq_len, ranks, rows_per_rank, seed):
    train = TextRows([np.arange(tokens)], range(tokens), seq_len, None)
    options = {"batch_size": ranks * rows_per_rank, "seed": seed}
    steps = 2 * len(train) // options["batch_size"] + 1
    rows, _ = read_on_ranks(train, steps, ranks=ranks, **options)
    for epoch in (rows[: len(train)], rows[len(train) : 2 * len(train)]):
        assert sorted(id_ for row in epoch for id_ in row[1] if id_ != IGNORED) == list(range(1, tokens))
    first, cursor = read_on_ranks(train, 1, **options)
    assert first + read_on_ranks(train, steps - 1, cursor=cursor, **options)[0] == rows


def test_the_order_is_new_for_each_epoch_and_seed():
    train = TextRows([np.arange(51)], range(51), 1, None)
    orders = [
        read_on_ranks(train, 1, batch_size=50, cursor=Cursor(50 * epoch), seed=seed)[0]
        for epoch in (0, 1, 10**12)
        for seed in (0, 1)
    ]
    assert all(one != other for one, other in itertools.combinations(orders, 2))


def test_any_row_is_as_likely_as_another_at_any_place():
    from scipy.stats import chisquare

    counts = np.zeros((6, 6))
    for seed, index in itertools.product(range(600), range(6)):
        counts[index, shuffled(index, 6, seed)] += 1
    assert chisquare(counts.ravel(), ddof=10).pvalue > 0.001


def test_the_order_is_that_of_earlier_versions():
    assert [shuffled(index, 10, seed=0) for index in range(10)] == [8, 0, 4, 5, 9, 7, 2, 3, 6, 1]


def test_collate_pads_out_of_sight():
    rows = [text_row(np.array(ids), len(ids) - 1, 9) for ids in ([1, 2, 9, 3, 4], [5, 6])]
    batch = collate(rows, isolated=True, length=5)
    assert batch.input_ids.tolist() == [[1, 2, 9, 3, 0], [5, 0, 0, 0, 0]]
    assert batch.targets.tolist() == [[2, 9, IGNORED, 4, IGNORED], [6, *[IGNORED] * 4]]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 0], [0, 0, 1, 2, 3]]
    assert batch.tokens == 5
    assert collate(rows, isolated=False).positions is None
    assert collate(rows, isolated=False).input_ids.shape == (2, 4)


def test_batches_follow_the_order_and_leave_no_trace(tmp_path):
    dataset = Text(path=write_documents(tmp_path / "a.jsonl", map(str, range(99))), seq_len=8).load(Bytes())
    threads, random_state = set(threading.enumerate()), torch.get_rng_state()
    loader = batches(dataset, Cursor(4), batch_size=4, share=Share(1, 2), seed=3)
    steps = list(itertools.islice(loader, 3))
    loader.close()
    expected, _ = read_on_ranks(dataset.train, 4, batch_size=4, seed=3)
    assert torch.cat([batch.input_ids for batch, _ in steps]).tolist() == [row[0] for row in expected[5::2]]
    assert [cursor.rows for _, cursor in steps] == [8, 12, 16]
    assert torch.equal(torch.get_rng_state(), random_state)
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
    assert set(threading.enumerate()) <= threads


def test_a_bad_row_met_while_streaming_keeps_its_message(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", ["fine"] * 30 + [5] + ["fine"] * 30)
    dataset = Text(path=path, streaming=True, val_fraction=0, shards=4).load(Bytes())
    with pytest.raises(UserError) as refusal:
        next(batches(dataset, Cursor(), batch_size=4, share=Share(), seed=0))
    assert str(refusal.value).splitlines()[0] == f"{path}:31: the column 'text' holds 5, which is not text."


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_batches_are_pinned(tmp_path):
    dataset = Text(path=write_documents(tmp_path / "a.jsonl", ["some text"] * 9)).load(Bytes())
    batch, _ = next(batches(dataset, Cursor(), batch_size=2, share=Share(), seed=0, pin_memory=True))
    assert batch.input_ids.is_pinned() and batch.targets.is_pinned()
