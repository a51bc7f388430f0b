import math

import numpy as np
import pytest

from lmexp.contracts import IGNORED, Dataset, Row
from lmexp.data import Bytes
from lmexp.evals import Loss

SEPARATOR = Bytes().separator_id


def loss_of(*targets, losses, largest_id=SEPARATOR, limit=None):
    rows = [Row(np.zeros(3, int), np.array(each), np.arange(3), 3) for each in targets]
    dataset = Dataset([], rows, Bytes(), 3, False, largest_id, {})
    return Loss(dataset, limit)(lambda rows: np.array(losses[: len(rows)], float))


def test_it_is_a_sum_over_a_count_and_a_special_token_has_no_bytes():
    metrics = loss_of([65, 66, SEPARATOR], [67, IGNORED, IGNORED], losses=[3, 5])
    expected = {"val/loss": 2, "val/perplexity": math.exp(2), "val/bits_per_byte": 8 / math.log(2) / 3}
    assert metrics == pytest.approx(expected)


@pytest.mark.parametrize(("limit", "loss"), [(1, 1), (9, 2)])
def test_limit_takes_the_first_rows(limit, loss):
    assert loss_of([65] * 3, [65] * 3, losses=[3, 9], limit=limit)["val/loss"] == loss


def test_without_validation_targets_there_is_no_metric():
    assert loss_of(losses=[]) == loss_of([IGNORED] * 3, losses=[0]) == {}


def test_ids_of_another_tokenizer_have_no_bits_per_byte():
    assert set(loss_of([65, 66, 5000], losses=[3], largest_id=5000)) == {"val/loss", "val/perplexity"}


def test_a_huge_loss_has_an_infinite_perplexity():
    assert loss_of([65] * 3, losses=[1e6])["val/perplexity"] == math.inf
