import numpy as np
import pytest
import torch

from lmexp.contracts import IGNORED, Row, Share
from lmexp.evals import scorer
from lmexp.evals.windows import Windows
from lmexp.models import materialise
from lmexp.parallel import Mesh
from tests.harness import on_ranks
from tests.parallel.deepspeed.training import Experiment


class Summing:
    """Scores a row by the sum of its targets, and records the batches."""

    def __init__(self, share=None, silent=False):
        self.share = share or Share()
        self.silent = silent  # like a pipeline stage other than the last
        self.batches = []

    def score(self, batch):
        self.batches.append(batch)
        return batch.targets.clamp(min=0).sum(1).float() * (not self.silent)


def row(value, tokens, padded_to=None, positions=None):
    ids = np.full(padded_to or tokens, value)
    targets = np.where(np.arange(len(ids)) < tokens, ids, IGNORED)
    return Row(ids, targets, np.arange(len(ids)) if positions is None else np.array(positions), tokens)


def score_with(strategy, rows, static_length=None, between_batches=lambda: None):
    return scorer(strategy, static_length=static_length, tokens_per_batch=16, between_batches=between_batches)(rows)


def shapes(strategy):
    return [tuple(batch.input_ids.shape) for batch in strategy.batches]


LENGTHS = [3, 8, 2, 20, 7, 3, 4]
ROWS = [row(value, tokens, padded_to=20) for value, tokens in enumerate(LENGTHS, 1)]
SCORES = [value * tokens for value, tokens in enumerate(LENGTHS, 1)]


def test_rows_are_grouped_by_length_and_scores_keep_the_given_order():
    strategy = Summing()
    assert score_with(strategy, ROWS).tolist() == SCORES
    assert shapes(strategy) == [(1, 20), (2, 8), (4, 4)]


@pytest.mark.parametrize(("static_length", "shape"), [(5, (3, 5)), (2, (4, 4))])
def test_a_static_length_gives_one_shape_that_cuts_no_row(static_length, shape):
    strategy = Summing()
    rows = [row(1, tokens) for tokens in (1, 4, 2, 3, 1)]
    assert score_with(strategy, rows, static_length).tolist() == [1, 4, 2, 3, 1]
    assert shapes(strategy) == [shape, shape]


def test_rounded_lengths_give_few_shapes_and_the_same_scores():
    strategy, lengths = Summing(), range(1, 301)
    score = scorer(strategy, static_length=None, tokens_per_batch=600, between_batches=int, round_lengths=True)
    assert score([row(1, tokens) for tokens in lengths]).tolist() == list(lengths)
    assert set(shapes(strategy)[:-1]) == {(2, 300), (2, 256), (4, 128), (9, 64), (18, 32)}


def test_positions_are_passed_only_where_a_document_restarts():
    strategy = Summing()
    score_with(strategy, [row(1, 2, padded_to=4, positions=[0, 1, 0, 0])])
    score_with(strategy, [row(1, 4, positions=[0, 1, 0, 1]), row(1, 3)])
    assert strategy.batches[0].positions is None
    assert strategy.batches[1].positions.tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]


def test_it_can_be_interrupted_between_batches():
    strategy = Summing()

    def stop_after_one():
        if strategy.batches:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        score_with(strategy, ROWS, between_batches=stop_after_one)
    assert len(strategy.batches) == 1


def two_pipelines_of_two_stages():
    rank = torch.distributed.get_rank()
    strategy = Summing(Share(rank // 2, 2), silent=rank % 2 == 0)
    return [score_with(strategy, ROWS[:count]).tolist() for count in (7, 1, 0)], shapes(strategy)


def test_every_rank_makes_the_same_calls_and_gets_every_score_once():
    results = on_ranks(4, two_pipelines_of_two_stages)
    assert results[0][0] == [SCORES, SCORES[:1], []]
    assert results == [results[0]] * 4


# The first four differ in their last token alone, as do the next two.
CHOICES = [[1, 2, 3, 4, each] for each in (5, 6, 7, 8)] + [[9, 8, 7], [9, 8, 6], [9, 5, 6], [3, 3, 3, 3]]
CHOICE_ROWS = [Windows(np.array(each), 16, 16, first_target=len(each) - 2)[0] for each in CHOICES]


def test_rows_that_differ_only_in_their_targets_share_a_pass():
    strategy = Summing()
    assert score_with(strategy, CHOICE_ROWS).tolist() == [sum(each[-2:]) for each in CHOICES]
    assert shapes(strategy) == [(4, 4)]


def choices_under(layouts):
    found = []
    for layout in layouts:
        spec = Experiment().spec()
        found.append(score_with(layout.start(spec, layout.arrange(spec, 2), None), CHOICE_ROWS))
    return found


@pytest.mark.full
def test_under_each_layout_they_score_as_they_would_alone():
    spec = Experiment().spec()
    model, ids = materialise(spec.model, spec.initial_weight), [torch.tensor(each) for each in CHOICES]
    expected = [
        torch.nn.functional.cross_entropy(model(each[None, :-1])[0, -2:], each[-2:], reduction="sum").item()
        for each in ids
    ]
    for scores in on_ranks(2, choices_under, [Mesh(zero_stage=3), Mesh(tp=2), Mesh(cp=2), Mesh(stages=2)])[0]:
        assert scores.tolist() == pytest.approx(expected, rel=1e-5)
