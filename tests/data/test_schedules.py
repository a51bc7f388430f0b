"""A batch ramp and a mix's phases read the same rows on any ranks, and from any checkpoint."""

import itertools
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmexp.contracts import Cursor, Share
from lmexp.data import Bytes, Mix, Text
from lmexp.data.order import BatchSizes, read_schedule, rows_of_step
from lmexp.errors import UserError
from tests.data.support import plain, read_on_ranks, seeded, write_documents
from tests.harness import read_metrics

SIZES = BatchSizes(8, [{"until": 3, "batch_size": 4}, {"until": 5, "batch_size": 12}])
PHASES = [
    {"until": 2, "weights": {"a": 1}},
    {"until": 4, "weights": {"a": 1, "b": 3}},
    {"until": 6, "weights": {"b": 1}},
]


@seeded
@given(st.dictionaries(st.integers(1, 20), st.integers(1, 9), max_size=4), st.integers(1, 9), st.integers(1, 200))
def test_lengths_equal_a_count_step_by_step(ramp, final, rows):
    sizes = BatchSizes(final, [{"until": until, "batch_size": ramp[until]} for until in sorted(ramp)])
    each = [ramp[min(ends)] if (ends := [end for end in ramp if end >= step]) else final for step in range(1, 201)]
    totals = list(itertools.accumulate(each, initial=0))
    assert [sizes.rows_through(step) for step in range(30)] == totals[:30]
    assert sizes.steps_for(rows) == next(step for step, total in enumerate(totals) if total >= rows)


@pytest.fixture
def sources(tmp_path):
    paths = {name: write_documents(tmp_path / f"{name}.jsonl", [f"{name * 4}{n}" for n in range(999)]) for name in "ab"}
    return {"a": Text(path=paths["a"], seq_len=16), "b": Text(path=paths["b"], seq_len=16, streaming=True, shards=6)}


def read(train, legs):
    """Each step's rows. A leg is some steps on some ranks, which ends in a checkpoint."""
    steps, cursor = [], Cursor()
    for count, ranks in legs:
        readers = [read_schedule(train, cursor, len(steps), SIZES, Share(rank, ranks), 0) for rank in range(ranks)]
        for _ in range(count):
            shares, cursors = zip(*map(next, readers), strict=True)
            steps.append(plain(itertools.chain(*zip(*shares, strict=True))))
        cursor = Cursor(
            cursors[0].rows, json.loads(json.dumps({k: v for each in cursors for k, v in each.shards.items()}))
        )
    return steps


@pytest.mark.parametrize("name", ["a", "b"], ids=["cached", "streamed"])
def test_a_ramp_only_regroups_the_rows(sources, name):
    train = sources[name].load(Bytes()).train
    steps = read(train, [(8, 1)])
    assert list(map(len, steps)) == [4, 4, 4, 12, 12, 8, 8, 8]
    assert list(itertools.chain(*steps)) == read_on_ranks(train, 15, batch_size=4)[0]
    assert (
        read(train, [(3, 2), (1, 1), (4, 4)]) == steps == [plain(rows_of_step(train, n, SIZES, 0)) for n in range(1, 9)]
    )


def test_phases_change_the_shares_and_each_source_goes_on_where_it_was(sources):
    def mixed(**keys):
        return Mix(sources=sources, seq_len=16, **keys).load(Bytes()).train

    def by_source(rows):
        return {name: sorted(row for row in rows if ord(name) in row[0]) for name in "ab"}

    train = mixed(weights={"a": 3, "b": 1}, phases=PHASES)
    steps = read(train, [(8, 1)])
    shares = [Counter({name: len(rows) for name, rows in by_source(step).items()}) for step in steps]
    assert [(each["a"], each["b"]) for each in shares] == [
        (4, 0),
        (4, 0),
        (1, 3),
        (3, 9),
        (0, 12),
        (0, 8),
        (6, 2),
        (6, 2),
    ]
    assert read(train, [(2, 2), (1, 4), (3, 1), (2, 2)]) == steps
    assert plain(rows_of_step(train, 7, SIZES, 0)) == steps[6]
    in_order = read_on_ranks(mixed(), 40, batch_size=2)[0]
    for name, rows in by_source(list(itertools.chain(*steps))).items():
        assert rows == sorted([row for row in in_order if ord(name) in row[0]][: len(rows)])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"phases": PHASES[::-1]}, "each must be later"),
        ({"phases": [{"until": 1, "weights": {"c": 1}}]}, "weighs c, and the sources are a, b"),
        ({"phases": [{"until": 1, "weights": {"a": 0}}]}, "some source a weight"),
        ({"weights": {"a": 1, "b": 0}}, "data.weights.b must be greater than 0"),
    ],
)
def test_wrong_phases_are_refused(sources, keys, message):
    with pytest.raises(UserError, match=message):
        Mix(sources=sources, **keys).load(Bytes())


@pytest.mark.full
def test_a_length_in_tokens_a_fork_and_the_data_command_follow_both(lmexp, small, sources):
    experiment = [each for each in small if not each.startswith("data")]
    for name, source in sources.items():
        experiment += [f"+data@data.sources.{name}=text", f"data.sources.{name}.path={source.path}"]
    experiment += ["data=mix", "data.seq_len=16", "data.phases=[{until:2,weights:{a:1}}]", "eval.loss.limit=1"]
    experiment += ["train.batch_ramp=[{until:3,batch_size:2}]", f"train.tokens={21 * 16}", "checkpoint.every=1"]
    lmexp(*experiment, "checkpoint.keep=9", "run.dir=run")
    assert read_metrics(lmexp.folder / "run", "rows") == [2, 4, 6, 14, 22]
    assert lmexp("plan", *experiment, "--json").json["tokens"] == 22 * 16
    rows = lmexp("data", *experiment, "--step", 2, "--json").json["rows"]
    assert [ord("a") in row["input_ids"] for row in rows] == [True, True]
    lmexp("fork", "run", "--step", 1, "run.dir=same")
    assert read_metrics(lmexp.folder / "same") == read_metrics(lmexp.folder / "run")
    later = lmexp("fork", "run", "--step", 2, "data.phases=[{until:1,weights:{b:1}}]", "run.dir=past")
    assert "from its start" not in later.stderr
    assert read_metrics(lmexp.folder / "past") == read_metrics(lmexp.folder / "run")
