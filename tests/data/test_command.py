"""The data options, through the real command."""

from pathlib import Path

import numpy as np
import pytest

from lmexp.commands.data import marked
from lmexp.config import build, compose
from lmexp.contracts import IGNORED
from lmexp.data import Bytes
from tests.data.support import write_documents, write_lines
from tests.harness import read_metrics

TINY = [
    "model.width=32",
    "model.layers=2",
    "precision=fp32",
    "optimizer=sgd",
    "train.batch_size=4",
    "run.sample_tokens=0",
]
TEXTS = [f"{number} " + "abc"[number % 3] * (number % 11) for number in range(200)]
PRESETS = ["tiny_shakespeare", "wikitext103", "openwebtext", "bookcorpus", "fineweb", "c4", "tinystories", "climbmix"]


def test_rows_are_shown_with_their_targets(lmexp, tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"prompt": "[bold]\x1b", "completion": "ok"}])
    arguments = ["data", "data=chat", "data.path=a.jsonl", "data.val_fraction=0", "data.seq_len=32"]
    assert (
        r"user\n[bold]\x1b<|im_end|>\n<|im_start|>assistant\n«ok<|im_end|>»\n (+2 padding)" in lmexp(*arguments).output
    )
    row = lmexp(*arguments, "--json").json["rows"][0]
    assert row["input_ids"][26:] == [*b"ok", 258, 10, 0, 0]
    assert row["targets"] == [IGNORED] * 25 + [*b"ok", 258] + [IGNORED] * 4
    assert row["positions"][:30] == list(range(30))


def test_a_special_token_and_its_spelling_look_different(load):
    dataset = load([{"prompt": "Hi", "completion": "<|im_end|>"}])
    assert marked(dataset.train[0], dataset.tokenizer).endswith(r"«⟦text: <|im_end|>⟧<|im_end|>»\n")
    assert any("spells a special token, which stays text: 1 of 1" in each for each in dataset.warnings)


@pytest.mark.full
@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_step_shows_the_rows_that_train(streaming, lmexp, tmp_path):
    write_documents(tmp_path / "a.jsonl", TEXTS)
    data = [
        *TINY,
        "data=text",
        "data.path=a.jsonl",
        "data.seq_len=64",
        "data.isolate_documents=true",
        f"data.streaming={streaming}",
        "seed=3",
    ]
    lmexp(*data, "train.steps=4", "run.dir=run", "eval=none")
    shown = [lmexp("data", "--json", "--step", step, *data).json["rows"] for step in (2, 3, 4)]
    targets = [int((np.array([row["targets"] for row in rows]) != IGNORED).sum()) for rows in shown]
    assert targets == np.diff(read_metrics(tmp_path / "run", "targets")).tolist()
    assert len(set(targets)) > 1


@pytest.mark.full
def test_a_stream_resumes_on_other_ranks(lmexp, tmp_path):
    write_documents(tmp_path / "a.jsonl", TEXTS)
    data = ["data=text", "data.path=a.jsonl", "data.streaming=true", "data.shards=4", "data.shuffle_buffer=5"]
    arguments = [*TINY, *data, "data.seq_len=32", "train.steps=20"]
    lmexp(*arguments, "run.dir=whole")
    lmexp(*arguments, "run.dir=parts", "parallel=ddp", "hw.devices=2", "train.stop_at=3")
    lmexp("resume", "parts", "train.stop_at=8")
    lmexp("resume", "parts", "parallel=single", "hw.devices=1", "train.stop_at=15")
    lmexp("resume", "parts")
    for key in ("train/loss", "val/loss"):
        assert read_metrics(tmp_path / "parts", key) == pytest.approx(read_metrics(tmp_path / "whole", key), rel=1e-5)


@pytest.mark.full
def test_a_mix_with_chat_resumes_bit_for_bit_without_its_template_file(lmexp, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}")
    write_documents(tmp_path / "a.jsonl", TEXTS)
    write_lines(tmp_path / "b.jsonl", [{"prompt": "q", "completion": text} for text in TEXTS])
    arguments = [
        *TINY,
        *("data=mix", "data.seq_len=48", "data.streaming=true", "train.steps=6"),
        *("+data@data.sources.web=text", "data.sources.web.path=a.jsonl", "data.weights.web=3"),
        *("+data@data.sources.talk=chat", "data.sources.talk.path=b.jsonl", "data.weights.talk=1"),
        "data.sources.talk.template=mine.jinja",
    ]
    lmexp(*arguments, "run.dir=whole")
    lmexp(*arguments, "run.dir=parts", "train.stop_at=3")
    template.unlink()
    lmexp("resume", "parts")
    assert read_metrics(tmp_path / "parts") == read_metrics(tmp_path / "whole")


@pytest.mark.full
def test_a_chat_run_outlives_its_template_file(lmexp, tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"prompt": "${é}", "completion": "yes"}] * 20)
    template = tmp_path / "mine.jinja"
    template.write_text(
        "{% for m in messages %}${{ m.role[0] }}{{ m.content }}<|end|>{% endfor %}{{ '$a' if add_generation_prompt }}"
    )
    data = ["data=chat", "data.path=a.jsonl", "data.template=mine.jinja", "data.seq_len=16", "tokenizer=chars"]
    lmexp(*TINY, *data, "optimizer.lr=0.3", "train.steps=40", "train.stop_at=2", "run.dir=run")
    template.unlink()
    lmexp("resume", "run")
    assert lmexp("generate", "run", "--chat", "--prompt", "${é}", "--temperature", 0, "--json").json["text"] == "yes"


@pytest.mark.parametrize(
    ("option", "name", "contents", "message"),
    [
        ("text", "a.txt", None, "data.path: there is no file at a.txt"),
        ("text", "a.txt", b"", "a.txt is empty"),
        (
            "chat",
            "a.jsonl",
            b'{"prompt": "a", "completion": "b"}\n{"prompt": "a"\n',
            "a.jsonl:2: this is not valid JSON",
        ),
        ("tokens", "a.bin", np.arange(900, dtype=np.uint16).tobytes(), "token id 899"),
    ],
    ids=["missing", "empty", "malformed", "beyond the vocabulary"],
)
def test_bad_data_exits_2_before_training(option, name, contents, message, lmexp, tmp_path):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    output = lmexp(*TINY, f"data={option}", f"data.path={name}", "run.dir=run", status=2).output
    assert message in output and "Traceback" not in output
    assert not Path(tmp_path, "run").exists()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_reads_local_files_too(preset, tmp_path):
    path = write_documents(tmp_path / "a.jsonl", TEXTS)
    dataset = build(compose([f"data={preset}", f"data.path={path}", "data.seq_len=16"])["data"]).load(Bytes())
    assert dataset.seq_len == 16 and len(dataset.validation) > 0
    assert (dataset.rows_per_epoch is None) == (preset in ("fineweb", "c4", "climbmix"))
