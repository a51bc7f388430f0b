"""By default a row holds every example that the model can take."""

import re

import pytest

from lmexp.config import compose
from lmexp.config.setup import resolve_setup
from lmexp.contracts import IGNORED
from lmexp.errors import UserError
from lmexp.run import Run
from lmexp.run.resolving import resolve_data
from tests.data.support import plain, write_documents, write_lines
from tests.experiments import SGD, assert_close

MODEL = ["model.width=16", "model.layers=2", "model.heads=2", "model.kv_heads=2", "precision=fp32", "hw=cpu"]
LEARNED = ["model.positions=learned", "model.context_length=1000"]
RECORDS = {
    "chat": lambda text: {"prompt": "Go on.", "completion": text},
    "preference": lambda text: {"prompt": "Go on.", "chosen": text, "rejected": "No."},
    "prompts": lambda text: {"prompt": text},
}
each_kind = pytest.mark.parametrize("kind", RECORDS)


def data(folder, kind, lengths, key="data"):
    rows = [RECORDS[kind](f"{index} ".ljust(length, "x")) for index, length in enumerate(lengths)]
    choice = f"data={kind}" if key == "data" else f"+data@{key}={kind}"
    return [choice, f"{key}.path={write_lines(folder / f'{kind}{len(rows)}.jsonl', rows)}"]


def load(*overrides):
    return resolve_data(resolve_setup(compose([*MODEL, *overrides])).config)[1]


def examples(rows):
    return [bytes(ids[ids < 256].tolist()) for ids in rows.examples()]


@each_kind
def test_nothing_is_dropped_and_any_layout_can_slice_a_row(tmp_path, kind):
    dataset = load(*data(tmp_path, kind, range(500, 3000, 100)))
    assert len(examples(dataset.train) + examples(dataset.validation)) == 25
    assert 2900 <= dataset.seq_len < 3100 and dataset.seq_len % 64 == 0


@each_kind
def test_what_is_dropped_is_counted_and_the_fix_works(tmp_path, kind):
    given = data(tmp_path, kind, [10] * 15 + [700] * 4 + [2000])

    def note(*overrides):
        return next((each for each in load(*given, *overrides).warnings if "dropped" in each), "")

    def fix(text):
        return re.search(r"set (data.seq_len=\d+)", text)[1]

    assert "5 of 20 (25%)" in (text := note("data.seq_len=256")) and not note(fix(text))
    assert "1 of 20 (5%)" in note(*LEARNED) and "context is 1,000" in note(*LEARNED)
    assert "1 of 20 (5%)" in note(*LEARNED, fix(note(*LEARNED, "data.seq_len=256")))
    assert len(load(*given, *LEARNED).validation)


def test_a_hub_model_and_a_teacher_limit_the_row(tmp_path):
    from transformers import LlamaConfig

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    LlamaConfig(**sizes, vocab_size=300, max_position_embeddings=200).save_pretrained(tmp_path / "hub")
    given = [*data(tmp_path, "chat", [10] * 9 + [700]), "data.overlong=truncate", "tokenizer=bytes"]
    config = compose([*given, "model=hf", f"model.name={tmp_path / 'hub'}"])
    assert resolve_data(resolve_setup(config).config)[1].seq_len == 200
    assert load(*given, "objective=distill", f"objective.teacher={tmp_path / 'hub'}").seq_len == 200


@each_kind
def test_the_split_does_not_move_with_the_length(tmp_path, kind):
    given = [*data(tmp_path, kind, [300] * 20 + [10] * 20), "data.val_fraction=0.25"]
    short, whole = (load(*given, f"data.seq_len={length}") for length in (128, 512))
    assert examples(short.validation) == examples(whole.validation) and len(examples(whole.validation)) == 10


def test_an_outlier_leaves_the_other_rows_as_they_were(tmp_path):
    without, beside = (
        load(*data(tmp_path, "chat", lengths), "data.val_fraction=0") for lengths in ([20] * 99, [20] * 99 + [26_000])
    )
    assert beside.usual_len == without.seq_len and beside.train[0].tokens > 26_000
    cut = [(*(each[: without.seq_len] for each in row[:3]), row[3]) for row in plain(beside.train[1:])]
    assert cut == plain(without.train)


def test_a_mix_holds_its_conversations(tmp_path):
    text = [
        "+data@data.sources.web=text",
        f"data.sources.web.path={write_documents(tmp_path / 'a.jsonl', ['a' * 999])}",
    ]
    assert load("data=mix", *text).seq_len == 128
    mix = load("data=mix", *text, *data(tmp_path, "chat", [200] * 9 + [5000], "data.sources.chat"))
    assert mix.statistics["chat"]["dropped_too_long"] == 0 and not any("replaces" in each for each in mix.warnings)
    assert mix.seq_len > 5000 and (mix.sources["web"].train[0].targets != IGNORED).sum() == mix.usual_len < 400


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "method", "layout"),
    [
        ("chat", "model/mlp=moe", "parallel=pipeline"),
        ("chat", "seed=0", "parallel=cp"),
        ("preference", "objective=dpo", "parallel=fsdp"),
    ],
)
def test_cutting_the_padding_changes_nothing(lmexp, kind, method, layout):
    """A micro-batch of a whole step has the outlier, and so is not cut."""
    run = [*MODEL, *SGD, *data(lmexp.folder, kind, [600, *range(5, 12)]), method, "data.pack=false"]
    run += ["train.batch_size=8", "train.steps=2", "run.sample_tokens=0"]
    lmexp(*run, "run.dir=whole")
    for name, more in {"cut": [], "laid_out": [layout]}.items():
        lmexp(*run, *more, "train.micro_batch_size=1", f"run.dir={name}")
        assert_close(lmexp.folder / name, lmexp.folder / "whole", 1e-4)


def test_a_fork_onto_longer_data_keeps_it(lmexp):
    lmexp(*MODEL, *data(lmexp.folder, "chat", [10] * 5), "train.steps=1", "run.sample_tokens=0", "run.dir=run")
    done = lmexp("fork", "run", data(lmexp.folder, "chat", [300] * 6)[1], "train.steps=2")
    assert "dropped" not in done.stderr and "x 384 tokens" in done.stdout


def test_a_micro_batch_fits_the_host(tmp_path, monkeypatch):
    config = compose([*MODEL, *data(tmp_path, "chat", [26_000] + [20] * 99)])
    monkeypatch.setattr("lmexp.hardware.cpu.Cpu.memory_bytes", lambda _: 16e9)
    assert Run(config).dims.micro_batch_size == 1  # whose mask alone has 26,000 x 26,000 floats
    monkeypatch.setattr("lmexp.hardware.cpu.Cpu.memory_bytes", lambda _: 2e9)
    with pytest.raises(UserError, match=r"drop the few longest examples, with data.seq_len=64"):
        (run := Run(config)).workload.check_fits(run.dims)


def test_plan_gives_the_warnings_and_the_rate(lmexp):
    plan = ["plan", *MODEL, *data(lmexp.folder, "chat", [10] * 9 + [300]), "data.seq_len=128", "optimizer.lr=0.003"]
    done = lmexp(*plan)
    assert "1 of 10 (10%)" in done.stderr and "learning rate 0.003" in done.stdout
    assert any("1 of 10 (10%)" in each for each in lmexp(*plan, "--json").json["warnings"])


@pytest.mark.parametrize(
    ("given", "key"),
    [
        *(("data=chat data.path=a", "data.seq_len=X"), ("data=prompts data.path=a", "data.seq_len=X")),
        *(("data=mix", each) for each in ("data.seq_len=X", "+data.weights.a=X", "data.phases=[{until:X,weights:{}}]")),
        ("seed=0", "eval.loss.limit=X"),
    ],
)
@pytest.mark.parametrize("value", ["1e20", str(10**20)])
def test_an_absurd_number_is_refused_by_its_key(given, key, value):
    with pytest.raises(UserError, match=key.lstrip("+").partition("=")[0]):
        resolve_setup(compose([*given.split(), key.replace("X", value)]))
