import math

import numpy as np
import pytest

from lmexp.contracts import IGNORED, Dataset, Row
from lmexp.data import Bytes, Chat, Mix, Text
from lmexp.evals import Loss
from tests.data.support import write_documents, write_lines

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


def sum_of_targets(rows):
    """A loss that tells which tokens were scored."""
    return np.array([row.targets[row.targets != IGNORED].sum() for row in rows], float)


def text_of(folder, name, text, **options):
    return Text(path=write_documents(folder / f"{name}.jsonl", [text]), val_fraction=0.5, **options)


@pytest.mark.parametrize("seq_len", [7, 128, 1000])
def test_a_limit_is_the_same_text_at_any_length(tmp_path, seq_len):
    text = "".join(map(str, range(1000, 1500)))[:1999]
    loss = Loss(text_of(tmp_path, "a", text, seq_len=seq_len).load(Bytes()), limit=3, limit_alike=True)
    assert loss(sum_of_targets)["val/loss"] == pytest.approx(np.mean(list(text[1001 : 1001 + 3 * 128].encode())))


@pytest.mark.parametrize("options", [{"pack": False}, {"seq_len": 100}, {"seq_len": 1000}])
def test_a_limit_is_the_same_conversations_however_they_are_packed(tmp_path, options):
    rows = [{"prompt": "?", "completion": "a" * length} for length in range(1, 41)]
    dataset = Chat(path=write_lines(tmp_path / "a.jsonl", rows), val_fraction=0.5, **options).load(Bytes())
    scored = Loss(dataset, limit=3, limit_alike=True).rows
    assert sum((row.targets == ord("a")).sum() for row in scored) == 21 + 22 + 23


@pytest.mark.parametrize("weights", [{"a": 1, "b": 9}, {"b": 1, "a": 9}])
def test_a_mix_shares_the_limit_whatever_its_weights(tmp_path, weights):
    sources = {name: text_of(tmp_path, name, name * size) for name, size in (("a", 9000), ("b", 2000))}
    dataset = Mix(sources=sources, weights=weights, seq_len=48).load(Bytes())
    metrics = Loss(dataset, limit=4, limit_alike=True)(sum_of_targets)
    assert [metrics[f"val/{name}loss"] for name in ("a/", "b/", "")] == [97, 98, 97.5]
    by_rows = Loss(dataset, limit=4)(sum_of_targets)
    assert by_rows["val/loss"] == by_rows["val/a/loss"] == 97 and "val/b/loss" not in by_rows
