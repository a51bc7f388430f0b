import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmexp.contracts import IGNORED
from lmexp.data import Bytes, Chars
from lmexp.errors import UserError
from lmexp.evals import Perplexity
from lmexp.evals.windows import Windows


@settings(derandomize=True, deadline=None, database=None)
@given(st.data())
def test_each_token_is_a_target_once_with_the_context_that_the_stride_leaves(data):
    length, window = data.draw(st.integers(2, 40)), data.draw(st.integers(1, 12))
    stride, first = data.draw(st.integers(1, window)), data.draw(st.integers(1, length - 1))
    scored = []
    for index, row in enumerate(Windows(np.arange(length), window, stride, first)):
        (places,) = np.nonzero(row.targets != IGNORED)
        assert 0 < row.tokens == len(row.input_ids) <= window
        assert (row.targets[places] == row.input_ids[places] + 1).all()
        assert index == 0 or (places >= window - stride).all()
        scored += row.targets[places].tolist()
    assert scored == list(range(first, length))


def text_of(perplexity):
    return Bytes().decode(perplexity.rows.ids.tolist())


@pytest.fixture
def build(tmp_path):
    def build(content, name="text.txt", tokenizer=None, **options):
        (tmp_path / name).write_bytes(content)
        return Perplexity(tokenizer or Bytes(), 8, 4, str(tmp_path / name), **options)

    return build


@pytest.mark.parametrize(("options", "tokens"), [({}, 29), ({"limit": 2}, 16), ({"limit": 3, "stride": 2}, 12)])
def test_the_mean_is_over_the_tokens_scored(build, one_nat_each, options, tokens):
    metrics = build(b"x" * 30, **options)(one_nat_each)
    assert metrics == pytest.approx({"perplexity/value": math.e, "perplexity/tokens": tokens, "perplexity/window": 8})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a [1], b.txt", "\ufeffoné\r\n\r\n${two}"),
        ("wiki.test.raw", "oné\n\n${two}"),
        ("rows.jsonl", '{"text": "oné"}\r\n\r\n{"Text": "${two}", "id": null}'),
        ("rows.csv", "id,text\n1,oné\n2,${two}\n"),
    ],
)
def test_files_as_people_save_them_give_one_text(build, name, content):
    assert text_of(build(content.encode(), name)) == "oné\n\n${two}"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"abc", {"window": 9}, r"window=9 is beyond the model's context.* 8 or less"),
        (b"abc", {"window": 4, "stride": 5}, "stride=5 would skip tokens"),
        (b"\n\n\n", {}, "text.txt holds no text"),
        (b"a\n\xe9", {}, "text.txt:2: this is not UTF-8"),
        (b"abc", {"tokenizer": Chars("ab")}, "text.txt: The character 'c'"),
        (b'{"body": "a"}', {"name": "a.jsonl"}, r"a.jsonl:1: .*'body'.*eval.perplexity.column"),
        (b'{"text": "a"}\n{"text": null}', {"name": "a.jsonl"}, "a.jsonl:2: text must be text"),
    ],
)
def test_bad_input_is_refused_by_the_constructor(build, content, options, message):
    with pytest.raises(UserError, match=message):
        build(content, **options)
