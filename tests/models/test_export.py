import json
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lmexp.data import Bytes, Chars, load_tokenizer
from lmexp.errors import RunError, UserError
from lmexp.models import MLP, Decoder, export_model, materialise, open_weights, starting_weights
from lmexp.models.hub.checks import streamed_logits
from lmexp.models.hub.companions import generation_config, read_companions
from lmexp.models.hub.repository import Repository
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


@pytest.mark.full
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


@pytest.mark.full
@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "gemma", "gpt_neox", "mixtral"])
def test_a_hub_model_leaves_in_the_form_it_came_with_its_added_tokens(tmp_path, kind):
    theirs = transformers_model(kind, tmp_path / "in")
    model = load_hf(tmp_path / "in", vocab_size=VOCABULARY + 3)
    assert export(model, tmp_path / "out").architecture == type(theirs).__name__
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    assert before.keys() == after.keys()
    assert_loads_in_transformers(tmp_path / "out", model)


@pytest.mark.full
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
    model.__class__ = type("Mine", (Decoder,), {"features": lambda *inputs: Decoder.features(*inputs)})
    assert export(model, tmp_path) == (None, False)
    with pytest.raises(UserError, match="init_from"):
        load_hf(tmp_path)
    again = meta_decoder()
    materialise(again, starting_weights(again, 0, open_weights(tmp_path, again)))
    assert again(token_ids()).equal(model(token_ids()))


def test_a_part_that_only_starts_otherwise_exports_as_a_llama(tmp_path):
    class Zeroed(MLP):
        def __init__(self, config):
            super().__init__(config)
            torch.nn.init.zeros_(self.down.weight)

    model = decoder(mlp=Zeroed)
    assert export(model, tmp_path).architecture == "LlamaForCausalLM"
    torch.testing.assert_close(load_hf(tmp_path)(token_ids()), model(token_ids()))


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


class LowRank(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(width, width, bias=False)
        self.down = torch.nn.Parameter(torch.ones(width, 1))

    def forward(self, inputs):
        return super().forward(inputs) + inputs @ self.down


def swap_layer(model):
    model.blocks["1"].attention.q = LowRank(32)


def add_hook(model):
    model.block_modules()[1].register_forward_hook(lambda _, __, hidden: hidden * torch.linspace(1, 1.01, 32))


def change_option(model):
    model.blocks["0"].mlp.activation = torch.tanh


def tie_blocks(model):
    model.blocks["1"].mlp = model.blocks["0"].mlp


@pytest.mark.full
@pytest.mark.parametrize("shape", ["llama", "gpt2", "vanilla"])
@pytest.mark.parametrize("change", [swap_layer, add_hook, change_option, tie_blocks])
def test_a_changed_decoder_is_not_passed_off_as_a_stock_one(tmp_path, shape, change):
    model, again = decoder(**SHAPES[shape]), meta_decoder(**SHAPES[shape])
    for each in (model, again):
        change(each)
    assert export(model, tmp_path) == (None, False)
    materialise(again, starting_weights(again, 0, open_weights(tmp_path, again)))
    assert again(token_ids()).equal(model(token_ids()))


@pytest.mark.full
def test_a_hook_on_a_hub_model_matters_only_if_it_changes_the_logits(tmp_path):
    transformers_model("gemma", tmp_path / "in")
    model = load_hf(tmp_path / "in")
    model.block_modules()[0].register_forward_hook(lambda *_: None)
    assert export(model, tmp_path / "watched").architecture == "GemmaForCausalLM"
    add_hook(model)
    assert export(model, tmp_path / "changed") == (None, False)


def test_the_check_holds_two_weights_at_most():
    model, alive, most = decoder(), weakref.WeakSet(), []

    class Watched(Tensors):
        def read(self, name):
            alive.add((weight := super().read(name).clone()).untyped_storage())
            most.append(len(alive))
            return weight

    logits = streamed_logits(meta_decoder(), Watched(model.named_parameters()), token_ids(), torch.float32)
    torch.testing.assert_close(logits, model(token_ids()))
    assert max(most) == 2


@pytest.mark.full
@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("tokenizer", [Bytes(), Chars("cafe\u0301 12")], ids=["bytes", "chars"])
def test_a_qwen2_export_splits_text_as_the_run_did(tmp_path, tokenizer, trust):
    from transformers import AutoTokenizer

    model, text = decoder(bias="qkv"), "cafe\u0301 12"
    export_model(model, Tensors(model.named_parameters()), tokenizer, tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=trust)
    assert (
        loaded.encode(text)
        == tokenizer.encode([text])[0].tolist()
        == load_tokenizer(tmp_path).encode([text])[0].tolist()
    )


@pytest.mark.full
def test_a_tokenizer_that_transformers_would_misread_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Bytes, "encode", lambda _, texts: [np.zeros(3, int) for _ in texts])
    with pytest.raises(UserError, match="into other tokens"):
        export(decoder(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("files", "same_tokenizer", "expected"),
    [
        ({"generation_config.json": {"eos_token_id": [7, 256], "top_p": 0.5}}, True, [256, 7]),
        ({"generation_config.json": {"eos_token_id": 7, "top_p": 0.5, "suppress_tokens": [1]}}, False, 256),
        ({"config.json": {"eos_token_id": 0}}, True, [256, 0]),
    ],
)
def test_the_sources_stop_tokens_follow_the_runs(tmp_path, files, same_tokenizer, expected):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content), encoding="utf-8-sig")
    merged = generation_config(read_companions(Repository(str(tmp_path)), same_tokenizer), Bytes())
    sampling = {"top_p": 0.5} if "generation_config.json" in files else {}
    assert merged == {"bos_token_id": 256, "eos_token_id": expected} | sampling
