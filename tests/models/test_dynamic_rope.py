"""RoPE that scales by length gives each document the loss that transformers gives it alone."""

import copy
import json

import pytest
import torch

from lmexp.data import Bytes
from lmexp.errors import UserError
from tests.harness import read_metrics
from tests.models.helpers import (
    assert_documents_are_isolated,
    assert_generates_as_without_a_cache,
    load_hf,
    token_ids,
    transformers_model,
)

pytestmark = pytest.mark.full

FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 7, **FACTORS}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
BY_LAYER = {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
MODELS = {
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 7},
    "llama": {"rope_parameters": DYNAMIC, "max_position_embeddings": 7},
    "phimoe": {"rope_parameters": LONG | {"short_mscale": 1.0, "long_mscale": 1.5}, "num_local_experts": 2},
    "olmoe": {"rope_parameters": DYNAMIC, "max_position_embeddings": 7, "num_experts": 2, "num_experts_per_tok": 1},
    "gemma3_text": {"rope_parameters": BY_LAYER, "max_position_embeddings": 7, "layer_types": list(BY_LAYER)},
}


def saved(kind, folder):
    """Its logits, each time from a copy that has seen no other length."""
    model = transformers_model(kind, folder, **copy.deepcopy(MODELS[kind]))
    return lambda ids: copy.deepcopy(model)(ids).logits


@pytest.mark.parametrize("kind", MODELS)
def test_neither_neighbours_nor_earlier_batches_change_a_document(kind, tmp_path):
    alone, ours = saved(kind, tmp_path), load_hf(tmp_path)
    ours(token_ids(length=30))
    assert_documents_are_isolated(ours, alone)
    torch.testing.assert_close(ours(token_ids(length=7)), alone(token_ids(length=7)), atol=1e-4, rtol=1e-4)


def test_generation_goes_past_the_original_length(tmp_path):
    alone, ours = saved("phi3", tmp_path), load_hf(tmp_path)
    assert_generates_as_without_a_cache(ours, alone, lengths=(9, 2, 6))
    assert_generates_as_without_a_cache(ours, alone, lengths=(3, 1), count=4)


def test_remote_code_is_kept_to_the_original_length(tmp_path, monkeypatch):
    alone = saved("phi3", tmp_path)
    monkeypatch.setattr("transformers.Phi3ForCausalLM.is_custom_code", lambda _: True)
    ours = load_hf(tmp_path)
    torch.testing.assert_close(ours(token_ids(length=7)), alone(token_ids(length=7)), atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="at 7 or less"):
        ours(token_ids(length=8))


def test_padded_rows_train_and_validate_as_they_would_alone(lmexp, tmp_path):
    alone = saved("phi3", tmp_path / "base")
    Bytes().save(tmp_path / "base")
    expected = {}
    for key, file, tokens in zip(("train/loss", "val/loss"), ("rows", "held"), token_ids(), strict=True):
        rows = [tokens[None, :length] for length in (5, 12, 7, 8)]
        (tmp_path / f"{file}.jsonl").write_text(
            "".join(json.dumps({"input_ids": ids[0].tolist()}) + "\n" for ids in rows)
        )
        losses = [torch.nn.functional.cross_entropy(alone(ids)[0, :-1], ids[0, 1:], reduction="none") for ids in rows]
        expected[key] = [torch.cat(losses).mean().item()] * (2 if file == "held" else 1)  # also before the step
    data = ["data=tokens", "data.path=rows.jsonl", "data.val_path=held.jsonl", "data.seq_len=20", "train.batch_size=4"]
    still = ["optimizer=sgd", "optimizer.lr=0", "train.steps=1", "precision=fp32", "run.sample_tokens=0"]
    lmexp("model=hf", "model.name=base", *data, *still, "train.micro_batch_size=2", "run.dir=run")
    for key, loss in expected.items():
        assert read_metrics(tmp_path / "run", key) == pytest.approx(loss, rel=1e-5)
