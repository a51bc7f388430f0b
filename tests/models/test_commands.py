"""`lmexp export`, `lmexp generate` and `model=hf`, through the real command."""

import json
import shutil
from functools import partial

import pytest
import torch

from lmexp.data import Bytes
from lmexp.models import materialise
from tests.harness import read_checkpoint, read_metrics
from tests.models.helpers import GPT2, load_hf, meta_decoder, token_ids, transformers_model

SMALL = ["model.width=32", "model.layers=2"]
QUICK = ["train.steps=2", "train.batch_size=4", "precision=fp32", "run.sample_tokens=0", "run.dir=run"]


@pytest.fixture
def train(lmexp, tmp_path):
    (tmp_path / "text.txt").write_text("one two three four. " * 100)
    return partial(lmexp, *QUICK, "data=text", "data.path=text.txt", "data.seq_len=16")


def logits_in_transformers(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)(token_ids()).logits


def trained_logits(run, **options):
    return materialise(meta_decoder(vocab_size=257, **options), read_checkpoint(run).get)(token_ids())


def test_a_sharded_run_exports_to_transformers_and_generates_the_same_there(lmexp, train, tmp_path):
    from transformers import pipeline

    train(*SMALL, "parallel=fsdp", "hw.devices=2", "train.steps=12")
    assert "step 12 to out as a LlamaForCausalLM" in lmexp("export", "run", "out").output
    torch.testing.assert_close(logits_in_transformers(tmp_path / "out"), trained_logits(tmp_path / "run"))
    ours = lmexp("generate", "run", "--prompt", "one t", "--temperature=0", "--max-tokens=8", "--json").json
    theirs = pipeline("text-generation", str(tmp_path / "out"))("one t", do_sample=False, max_new_tokens=8)
    assert ours["text"] and ours["prompt"] + ours["text"] == theirs[0]["generated_text"]
    assert "new or empty folder" in lmexp("export", "run", "out", status=2).output


@pytest.mark.full
def test_an_earlier_step_of_a_gpt2_exports(lmexp, train, tmp_path):
    train("model=gpt2_124m", *SMALL, "model.heads=4", "tokenizer=bytes", "checkpoint.every=1")
    report = lmexp("export", "run", "out", "--step", 1, "--json").json
    assert (report["step"], report["architecture"]) == (1, "GPT2LMHeadModel")
    shutil.rmtree(tmp_path / "run/checkpoints/step_2")
    expected = trained_logits(tmp_path / "run", **GPT2, context_length=1024)
    torch.testing.assert_close(logits_in_transformers(tmp_path / "out"), expected)


@pytest.mark.full
def test_another_shape_loads_back_in_lmexp(lmexp, train):
    train("model=shakespeare", *SMALL, "tokenizer=chars")
    assert "lmexp's own format" in lmexp("export", "run", "out").output
    first, second = (lmexp("generate", name, "--prompt", "one", "--max-tokens=30") for name in ("run", "out"))
    assert first.stdout == second.stdout and first.stdout.startswith("one")
    assert "no chat template" in lmexp("generate", "out", "--chat", "--prompt", "one", status=2).output


@pytest.mark.full
def test_a_bitnet_run_exports_its_ternary_weights(lmexp, train, tmp_path):
    train(*SMALL, "quantize=bitnet", "quantize.input_norms=false")
    assert "ternary" in lmexp("export", "run", "out").output
    assert len(load_hf(tmp_path / "out").blocks["0"].mlp.up.weight.unique()) == 3


@pytest.mark.full
def test_a_wrapped_model_is_tuned_on_chats_then_resumed_and_exported_without_its_original(lmexp, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    transformers_model("gemma2", tmp_path / "base", vocab_size=257, head_dim=8, final_logit_softcapping=5.0)
    Bytes().save(tmp_path / "base")
    (tmp_path / "chat.jsonl").write_text('{"prompt": "Hi", "completion": "Yes"}\n' * 40)
    chat = ["data=chat", "data.path=chat.jsonl", "data.template=chatml", "data.seq_len=64"]
    tuning = ["optimizer=adamw", "optimizer.lr=0.02", "train.steps=30", "train.stop_at=1"]
    lmexp(*QUICK, *chat, *tuning, "model=hf", "model.name=base")
    shutil.rmtree(tmp_path / "base")
    lmexp("resume", "run")
    assert read_metrics(tmp_path / "run", "val/loss")[-1] < 0.5
    assert lmexp("generate", "run", "--chat", "--prompt", "Hi", "--temperature=0").stdout == "Yes\n"
    assert "Gemma2ForCausalLM" in lmexp("export", "run", "out").output
    tokenizer, model = (kind.from_pretrained(tmp_path / "out") for kind in (AutoTokenizer, AutoModelForCausalLM))
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].size(1) :]
    assert tokenizer.decode(reply) == "Yes<|im_end|>"
    assert model.generation_config.eos_token_id[-1] == 2  # the original's


@pytest.mark.full
def test_the_sources_companion_files_reach_the_export_of_a_later_run(lmexp, train, tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    transformers_model("llama", tmp_path / "base")
    Bytes().save(tmp_path / "base")
    settings = {"do_sample": True, "temperature": 0.3, "eos_token_id": [10]}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(settings))
    (tmp_path / "base/LICENSE.txt").write_text("Be kind.")
    AutoTokenizer.from_pretrained(tmp_path / "base", model_max_length=300, truncation_side="left").save_pretrained(
        tmp_path / "base"
    )
    train(*SMALL, "model.kv_heads=2", "model.mlp_width=48", "model.vocab_size=260", "init_from=base")
    shutil.rmtree(tmp_path / "base")
    lmexp("fork", "run", "train.steps=3", "run.dir=fork")
    shutil.rmtree(tmp_path / "run")
    train(*SMALL, "model.kv_heads=2", "model.mlp_width=48", "model.vocab_size=260", "init_from=fork")
    shutil.rmtree(tmp_path / "fork")
    lmexp("export", "run", "out")
    loaded = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (loaded.temperature, loaded.eos_token_id) == (0.3, [256, 10])
    assert (tmp_path / "out/LICENSE.txt").read_text() == "Be kind."
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("a" * 9 + "b" * 300, truncation=True).input_ids == [98] * 300


@pytest.mark.full
def test_no_export_goes_without_the_settings_that_came_with_the_weights(lmexp, small, tmp_path):
    transformers_model("llama", base := tmp_path / "base")
    (base / "tokenizer_config.json").write_text("{\n,")
    experiment = [*small, *SMALL, "model.kv_heads=2", "model.mlp_width=48", "model.vocab_size=260", "train.steps=1"]
    experiment += ["tokenizer=bytes", "init_from=base", "run.dir=run"]
    assert "tokenizer_config.json:2" in lmexp(*experiment, status=2).stderr and not (tmp_path / "run").exists()
    (base / "tokenizer_config.json").unlink()
    lmexp(*experiment)
    shutil.rmtree(base)
    (tmp_path / "run/source").rename(tmp_path / "kept")  # the first release kept none
    assert "run/source" in lmexp("export", "run", "out", status=2).stderr and not (tmp_path / "out").exists()
    (tmp_path / "run/source").mkdir()
    (tmp_path / "run/source/generation_config.json").write_text('{"eos_token_id": 10}')
    lmexp("export", "run", "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [256, 10]


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    [["parallel=fsdp"], ["parallel=deepspeed", "parallel.zero_stage=3"]],
    ids=["fsdp", "zero3"],
)
def test_a_wrapped_model_with_frozen_embeddings_trains_the_same_when_sharded(train, tmp_path, layout):
    base = transformers_model("bloom", tmp_path / "base")
    Bytes().save(tmp_path / "base")
    recipe = ["model=hf", "model.name=base", "model.freeze_embeddings=true", "optimizer=sgd", "optimizer.lr=0.1"]
    train(*recipe, "data.isolate_documents=true")
    train(
        *recipe,
        "data.isolate_documents=true",
        *layout,
        "hw.devices=2",
        "train.activation_checkpointing=true",
        "run.dir=sharded",
    )
    sharded = read_checkpoint(tmp_path / "sharded", "model/transformer.")
    torch.testing.assert_close(sharded, read_checkpoint(tmp_path / "run", "model/transformer."))
    unchanged = [name for name, weight in base.named_parameters() if weight.ndim > 1 and weight.equal(sharded[name])]
    assert unchanged == ["transformer.word_embeddings.weight"]


@pytest.mark.full
@pytest.mark.parametrize("spare_rows", [0, 7])
def test_frozen_embeddings_cannot_learn_a_templates_tokens(train, tmp_path, spare_rows):
    transformers_model("llama", tmp_path / "base", vocab_size=257 + spare_rows)
    Bytes().save(tmp_path / "base")
    (tmp_path / "chats.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 40)
    tune = partial(train.func, *QUICK, "model=hf", "model.name=base", "model.freeze_embeddings=true", "data=chat")
    data = ["data.path=chats.jsonl", "data.seq_len=32"]
    assert "could not learn the added tokens <|im_start|>, <|im_end|>" in tune(*data, status=2).output
    assert not (tmp_path / "run").exists()
    (tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    tune(*data, "data.template=plain.jinja")


@pytest.mark.full
def test_a_model_with_a_short_context_generates_but_refuses_longer_rows(lmexp, train, tmp_path):
    transformers_model("gpt2", tmp_path / "base", max_position_embeddings=8)
    Bytes().save(tmp_path / "base")
    text = lmexp("generate", "base", "--prompt", "\x1b[2J a long prompt", "--max-tokens=20").stdout
    assert text.startswith("\ufffd[2J a long prompt")
    assert "use data.seq_len=8" in train("model=hf", "model.name=base", status=2).output


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", ".", "out"], "is not a run folder"),
        (["generate", "./absent"], "absent"),
        (["generate", ".", "--temperature=-1"], "--temperature must be"),
        (["generate", ".", "--prompt", "caf\udce9"], "not UTF-8"),
    ],
)
def test_bad_arguments_are_explained(lmexp, arguments, message):
    assert message in lmexp(*arguments, status=2).output
