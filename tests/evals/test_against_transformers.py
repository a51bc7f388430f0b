"""Real files and GPT-2's tokenizer, against a scorer that shares no code with ours."""

import json
import math

import numpy as np
import pytest
import torch

from lmexp.data import load_tokenizer
from lmexp.evals import ArcEasy, HellaSwag, Perplexity

pytestmark = pytest.mark.full
NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(NAME).eval(), AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(NAME)


@pytest.fixture
def score(reference, score_with):
    return score_with(lambda ids: reference[0](ids).logits)


@torch.no_grad()
def log_likelihood(model, ids, last):
    """Of the `last` tokens of `ids`."""
    logits = model(torch.tensor([ids[:-1]])).logits[0, -last:]
    return logits.log_softmax(-1)[range(last), ids[-last:]].sum().item()


def hellaswag_texts(row):
    return f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}".strip(), row["endings"]


def arc_texts(row):
    return f"Question: {row['question']}\nAnswer:", row["choices"]["text"]


@pytest.mark.parametrize(
    ("task", "file", "texts"),
    [(HellaSwag, "hellaswag_activitynet.jsonl", hellaswag_texts), (ArcEasy, "arc_easy_validation.jsonl", arc_texts)],
)
def test_choices(real_data, reference, tokenizer, score, task, file, texts):
    model, plain = reference
    path, window = real_data / "eval" / file, 32  # short enough to cut some contexts
    ours = task(tokenizer, 1024, 8, str(path), window=window, limit=3).log_likelihoods(score)
    for line, totals in zip(path.read_text().splitlines()[:3], ours, strict=True):
        context, choices = texts(json.loads(line))
        wholes = [plain.encode(f"{context} {choice}") for choice in choices]
        start = len(plain.encode(context))
        expected = [log_likelihood(model, ids[-window - 1 :], len(ids) - start) for ids in wholes]
        np.testing.assert_allclose(totals, expected, atol=1e-3)


def test_perplexity(real_data, reference, tokenizer, score, tmp_path):
    model, plain = reference
    text = (real_data / "text/wikitext2_raw_test.txt").read_text(encoding="utf-8")[:400]
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    ids, total, done = plain.encode(text), 0.0, 1
    for start in range(0, len(ids), 24):
        end = min(start + 33, len(ids))
        if end > done:
            total, done = total + log_likelihood(model, ids[start:end], end - done), end
    ours = Perplexity(tokenizer, 1024, 8, str(tmp_path / "text.txt"), window=32, stride=24)(score)
    assert ours["perplexity/value"] == pytest.approx(math.exp(-total / (len(ids) - 1)), rel=1e-4)
