import json

import pytest
import torch
from safetensors.torch import load_file

from lmexp.data import Bytes
from lmexp.errors import RunError, UserError
from lmexp.models import Decoder, export_model, materialise, open_weights, starting_weights
from tests.models.helpers import (
    GPT2,
    SHAPES,
    VOCABULARY,
    Tensors,
    decoder,
    load_hf,
    meta_decoder,
    token_ids,
    transformers_model,
)


def export(model, folder, dtype=None):
    return export_model(model, Tensors(model.named_parameters()), Bytes(), folder, dtype)


def assert_loads_in_transformers(folder, model):
    from transformers import AutoModelForCausalLM

    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert theirs.generation_config.eos_token_id == theirs.config.eos_token_id == 256
    torch.testing.assert_close(theirs(token_ids()).logits, model(token_ids()), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "architecture"),
    [
        ({"kv_heads": 1, "rotary_base": 50.0, "dropout": 0.1}, "LlamaForCausalLM"),
        ({"bias": True, "rotary_scaling": {"type": "linear", "factor": 2.0}}, "LlamaForCausalLM"),
        ({"bias": "qkv"}, "Qwen2ForCausalLM"),
        (SHAPES["grouped"], "Qwen3ForCausalLM"),
        (GPT2, "GPT2LMHeadModel"),
        (GPT2 | {"bias": False, "activation": "squared_relu"}, "GPT2LMHeadModel"),
        (GPT2 | {"tie_embeddings": False, "activation": "relu"}, "GPT2LMHeadModel"),
        (GPT2 | {"kv_heads": 2}, None),
        ({"activation": "squared_relu"}, None),
        (SHAPES["vanilla"], None),
    ],
)
def test_an_export_has_the_models_logits(tmp_path, options, architecture):
    model = decoder(**options)
    assert export(model, tmp_path).architecture == architecture
    torch.testing.assert_close(load_hf(tmp_path)(token_ids()), model(token_ids()))
    if architecture:
        assert_loads_in_transformers(tmp_path, model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "gemma", "gpt_neox", "mixtral"])
def test_a_hub_model_leaves_in_the_form_it_came_with_its_added_tokens(tmp_path, kind):
    theirs = transformers_model(kind, tmp_path / "in")
    model = load_hf(tmp_path / "in", vocab_size=VOCABULARY + 3)
    assert export(model, tmp_path / "out").architecture == type(theirs).__name__
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    assert before.keys() == after.keys()
    assert_loads_in_transformers(tmp_path / "out", model)


@pytest.mark.slow
def test_a_large_model_is_written_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("lmexp.models.hub.export.SHARD_BYTES", 40_000)
    model = decoder()
    export(model, tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 3
    assert_loads_in_transformers(tmp_path, model)


def test_the_dtype_is_the_checkpoints_unless_chosen(tmp_path):
    export(decoder().bfloat16(), tmp_path / "bfloat16")
    export(decoder(), tmp_path / "float16", torch.float16)
    for folder in tmp_path.iterdir():
        assert json.loads((folder / "config.json").read_text())["dtype"] == folder.name
        dtypes = {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()}
        assert dtypes == {getattr(torch, folder.name)}


def test_a_users_own_model_is_not_passed_off_as_a_llama(tmp_path):
    model = decoder()
    model.__class__ = type("Mine", (Decoder,), {})
    assert export(model, tmp_path) == (None, False)
    with pytest.raises(UserError, match="init_from"):
        load_hf(tmp_path)
    again = meta_decoder()
    materialise(again, starting_weights(again, 0, open_weights(tmp_path, again)))
    assert again(token_ids()).equal(model(token_ids()))


def test_a_newer_export_format_is_refused(tmp_path):
    export(decoder(**SHAPES["vanilla"]), tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="export format 2"):
        load_hf(tmp_path)


def test_the_weights_are_as_readable_as_the_other_files(tmp_path):
    export(decoder(), tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    for target in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(UserError, match="new or empty folder"):
            export(decoder(), target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_failed_export_leaves_nothing_that_looks_whole(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Bytes, "save", full_disk)
    with pytest.raises(RunError, match="No space left"):
        export(decoder(), tmp_path / "out")
    assert not (tmp_path / "out").exists()
