"""Sizes that cannot be meant are refused at once, and a real model of any size can still be planned."""

import json
import resource
import subprocess
import sys

import pytest

CAP_BYTES = 8 * 10**9
LLAMA_405B = "model.width=16384 model.layers=126 model.heads=128 model.kv_heads=8 model.mlp_width=53248"
LLAMA_405B += " model.vocab_size=128256"


def capped(folder, *arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))

    command = [sys.executable, "-m", "lmexp", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, preexec_fn=cap, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.width=1000000", "model.width=1000000 is not valid"),
        ("model.layers=1000000", "model.layers=1000000 is not valid"),
        ("model.vocab_size=1e12", "model.vocab_size="),
        ("train.batch_size=1000000000", "train.batch_size=1000000000 is not valid"),
        ("train.batch_size=1000000 data.seq_len=1024", "counts rows, not tokens"),
        ("adapter=lora adapter.rank=1e20", "adapter.rank=1e+20 is not valid"),
        ("objective=distill objective.teacher=. objective.temperature=1e200", "objective.temperature=1e+200 is not"),
        ("objective=grpo objective.max_new_tokens=4000000", "objective.max_new_tokens=4000000 is not valid"),
        ("objective=dpo objective.beta=1e200", "objective.beta=1e+200 is not valid"),
        ("train.epochs=1e200", "train.epochs=1e+200 is not valid"),
        ("hw.devices=1000000", "hw.devices=1000000 is not valid"),
        ("run.name=" + "[" * 3000 + "]" * 3000, "Cannot read the override"),
    ],
    ids=lambda text: text[:30],
)
def test_a_size_beyond_its_limit_is_refused(lmexp, small, overrides, words):
    assert words in lmexp(*small, *overrides.split(), status=2).stderr


@pytest.mark.full
@pytest.mark.parametrize("text", ["a: " + "[" * 100_000 + "]" * 100_000, "a: " + "{a: " * 500 + "}" * 500], ids=len)
def test_deeply_nested_files_are_refused(lmexp, small, text):
    (lmexp.folder / "own" / "optimizer").mkdir(parents=True)
    for name in ("deep.yaml", "own/optimizer/deep.yaml"):
        (lmexp.folder / name).write_text(text)
    (lmexp.folder / "config.json").write_text('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}")
    for arguments in (
        ["reproduce", "deep.yaml"],
        [*small, "--config-dir", "own", "optimizer=deep"],
        [*small, "parallel=deepspeed", "parallel.config=config.json"],
        ["model=hf", "model.name=.", "tokenizer=bytes"],
    ):
        assert "deep" in lmexp(*arguments, status=2).stderr


def test_so_is_a_hugging_face_config_with_endless_layers(lmexp):
    (lmexp.folder / "config.json").write_text(json.dumps({"model_type": "opt", "num_hidden_layers": 10**6}))
    assert "1,000,000 layers" in lmexp("model=hf", "model.name=.", "tokenizer=bytes", status=2).stderr


@pytest.mark.full
def test_weights_beyond_the_machines_memory_are_refused_and_can_be_planned(tmp_path, small):
    refused = capped(tmp_path, *small, *LLAMA_405B.split(), "run.dir=run")
    assert refused.returncode == 2 and "the weights alone" in refused.stderr, refused.stderr
    assert not (tmp_path / "run").exists()
    planned = capped(tmp_path, "plan", *small, *LLAMA_405B.split(), "--json")
    assert json.loads(planned.stdout)["parameters"] == 405_853_388_800
