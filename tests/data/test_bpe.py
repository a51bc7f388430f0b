"""Training text is in Latin letters here and validation text is not, so a token shows what the BPE has seen."""

import gzip
import json
import random
import re
import shutil
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmexp.data import Bpe, Chat, HuggingFace, Mix, Preference, Prompts, Text, Tokens, load_tokenizer
from lmexp.data.sources import corpus
from lmexp.errors import UserError
from tests.data.support import joined, seeded, write_documents, write_lines
from tests.experiments import assert_identical
from tests.harness import read_metrics

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
LATIN, GREEK, CYRILLIC = "abcdefghijklmnop", "αβγδ", "абвг"


def prose(letters, count, words=20, seed=0):
    draw = random.Random(seed)
    known = ["".join(draw.choices(letters, k=draw.randint(2, 6))) for _ in range(60)]
    return [" ".join(draw.choices(known, k=words)) for _ in range(count)]


def exhausted(source, **options):
    """With every word of its sample as a token."""
    with pytest.raises(UserError, match="only enough for") as refusal:
        Bpe(10**5, **options).trained_on(source)
    return Bpe(int(re.search(r"tokenizer.size=(\d+)", str(refusal.value))[1]), **options).trained_on(source)


def has_learnt(tokenizer, letters):
    return any(set(tokenizer.decode([id_])) & set(letters) for id_ in range(256, tokenizer.size - len(SPECIAL)))


def upper(record):
    return {"text": record["text"].upper()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    texts = [*prose(LATIN, 50), "x<|im_end|>" * 99, " " * 5000, "1234567 " * 99, "हिन्दी " * 99]
    return exhausted(Text(path=write_documents(tmp_path_factory.mktemp("bpe") / "a.jsonl", texts), val_fraction=0))


@seeded
@given(st.lists(st.text() | st.sampled_from([*SPECIAL, "\r\n", "  ", "\0", "e\u0301", "\ufeff"])).map("".join))
def test_any_text_survives_a_round_trip_as_text(trained, text):
    [ids] = trained.encode([text])
    assert trained.decode(ids) == text and trained.byte_lengths()[ids].sum() == len(text.encode())
    assert not set(ids) & set(trained.added_tokens)


def test_the_split_keeps_words_whole_and_numbers_short(trained):
    [ids] = trained.encode([" हिन्दी 1234567"])
    assert [trained.decode([id_]) for id_ in ids] == [" हिन्दी", " ", "123", "456", "7"]


def test_a_long_run_of_one_character_can_be_cut(trained, tmp_path):
    path = write_documents(tmp_path / "a.jsonl", [text := "a" + " " * 300_000 + "b"])
    assert trained.decode(joined(Text(path=path, val_fraction=0).load(trained).train)) == text + SPECIAL[0]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("transform", [None, upper])
def test_it_learns_what_trains_and_nothing_that_validates(name, transform, tmp_path, monkeypatch):
    """The end compresses far better than the start, so a fifth of the tokens would reach back into the sample."""
    monkeypatch.setattr(corpus, "BLOCK_TOKENS", 100)
    texts, path = [*prose(LATIN, 75), *prose(GREEK, 2), *[prose(LATIN, 1, words=1)[0] * 100] * 9], tmp_path / name
    whole = SPECIAL[0].join(texts) + SPECIAL[0]
    path.write_text(whole := "\n".join(texts)) if name == "a.txt" else write_documents(path, texts)
    whole += SPECIAL[0] * (name == "a.txt")
    before = re.split(f"[{GREEK}]", whole)[0]
    source = Text(path=str(path), val_fraction=1 - len(before) / len(whole.encode()), transform=transform)
    tokenizer = exhausted(source)
    assert not has_learnt(tokenizer, GREEK + GREEK.upper())
    assert has_learnt(tokenizer, LATIN.upper()) == bool(transform)
    tokenizer.save(tmp_path)
    for loaded in (tokenizer, HuggingFace(str(tmp_path))):
        assert tokenizer.decode(joined(source.load(loaded).validation)).lstrip() == whole.removeprefix(before)


def test_the_end_of_the_training_text_is_learnt(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", [*prose(LATIN, 90), *prose(CYRILLIC, 1), *prose(LATIN, 6)])
    assert has_learnt(exhausted(Text(path=path)), CYRILLIC)


@pytest.mark.parametrize("streaming", [False, True])
def test_files_that_validate_are_left_out(streaming, tmp_path):
    write_documents(tmp_path / "a.jsonl", prose(LATIN, 50))
    held = write_documents(tmp_path / "b.jsonl", prose(GREEK, 50))
    assert not has_learnt(exhausted(Text(path=str(tmp_path), val_path=held, streaming=streaming)), GREEK)


def test_a_stream_holds_out_documents_from_all_over_an_archive(tmp_path):
    def source_of(texts):
        rows = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
        return Text(path=str(tmp_path / "a.jsonl.gz"), streaming=True, val_fraction=0.2)

    source = source_of(letters := [chr(0x4E00 + index) * 3 for index in range(50)])
    tokenizer = exhausted(source)
    held = tokenizer.decode(joined(source.load(tokenizer).validation))
    assert [len(tokenizer.encode([each])[0]) > 1 for each in letters] == [each in held for each in letters]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_large_corpus_is_sampled_from_all_over_in_little_memory(streaming, tmp_path):
    for name, letters in {"a": LATIN, "b": LATIN, "c": CYRILLIC}.items():
        write_documents(tmp_path / f"{name}.jsonl", prose(letters, 100, words=200) * 40)
    tracemalloc.start()
    tokenizer = Bpe(400, sample_chars=50_000).trained_on(Text(path=str(tmp_path), streaming=streaming))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert has_learnt(tokenizer, LATIN) and has_learnt(tokenizer, CYRILLIC)
    assert peak_bytes < (tmp_path / "a.jsonl").stat().st_size


def examples(kind, texts):
    replies = {Chat: ["completion"], Preference: ["chosen", "rejected"], Prompts: []}[kind]
    return [{"prompt": text} | {name: f" {name} {text}" for name in replies} for text in texts]


@pytest.mark.parametrize("kind", [Chat, Preference, Prompts])
def test_examples_that_validate_are_left_out(kind, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", examples(kind, [*prose(LATIN, 19), *prose(GREEK, 1)]))
    tokenizer = exhausted(source := kind(path=path, hold_out_first=True))
    assert has_learnt(tokenizer, LATIN) and not has_learnt(tokenizer, GREEK)
    assert source.load(tokenizer).tokenizer.fingerprint == tokenizer.fingerprint  # the template adds no token
    with pytest.raises(UserError, match="hold_out_first=true"):
        Bpe(300).trained_on(kind(path=path, hold_out_first=False))


def test_each_source_of_a_mix_has_its_share_of_the_sample(tmp_path):
    web = Text(path=write_documents(tmp_path / "a.jsonl", prose(LATIN, 3000)), streaming=True)
    chat = Chat(path=write_lines(tmp_path / "b.jsonl", examples(Chat, [*prose(CYRILLIC, 190), *prose(GREEK, 10)])))
    phases = [{"until": 5, "weights": {"chat": 1, "web": 1}}]
    mix = Mix(sources={"web": web, "chat": chat}, weights={"web": 1, "chat": 0}, phases=phases)
    text = "".join(mix.training_text(40_000)[1])
    assert not set(text) & set(GREEK) and len(text) < 40_000
    assert 0.1 < sum(letter in CYRILLIC for letter in text) / len(text) < 0.25


def test_what_cannot_train_it_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"data.sources.ids: .* tokenizer=hf"):
        Bpe().trained_on(Mix(sources={"ids": Tokens(path="a.bin")}))
    for text, message in {"": "a.jsonl is empty", '{"text": "a"}\n{"text"\n': "a.jsonl:2: "}.items():
        (tmp_path / "a.jsonl").write_text(text)
        with pytest.raises(UserError, match=message):
            Bpe().trained_on(Text(path=str(tmp_path / "a.jsonl")))
    with pytest.raises(UserError, match="not trained"):
        Text(path=write_documents(tmp_path / "b.jsonl", ["abc"])).load(Bpe())


def test_a_size_alone_is_refused(lmexp):
    assert "add tokenizer=bpe" in lmexp("data", "tokenizer.size=1000", status=2).stderr


def test_a_plan_knows_its_size_without_the_data(lmexp):
    plan = lmexp("plan", "data=fineweb", "tokenizer=bpe", "tokenizer.size=1000", "--json").json
    assert plan == lmexp("plan", "data=fineweb", "model.vocab_size=1000", "--json").json


@pytest.mark.full
def test_a_run_keeps_it(lmexp, small, tmp_path):
    from transformers import AutoTokenizer

    text = write_documents(tmp_path / "a.jsonl", prose(LATIN, 60))
    command = [*small, f"data.path={text}", "tokenizer=bpe", "tokenizer.size=400", "train.steps=4"]
    lmexp(*command, "run.dir=whole")
    elsewhere = {"LMEXP_CACHE": str(tmp_path / "cache"), "RAYON_NUM_THREADS": "3", "PYTHONHASHSEED": "1"}
    lmexp(*command, "train.stop_at=2", "run.dir=run", env=elsewhere)
    lmexp("resume", "run")
    assert_identical(tmp_path / "run", tmp_path / "whole")
    ours = load_tokenizer(tmp_path / "run" / "tokenizer")
    assert lmexp("eval", "run", "--json").json["val/loss"] == pytest.approx(
        read_metrics(tmp_path / "run", "val/loss")[-1]
    )

    chats = ["data=chat", "data.path=" + write_lines(tmp_path / "chat.jsonl", examples(Chat, prose(GREEK, 20, 3)))]
    tuning = ["init_from=run", *chats, "tokenizer=bpe", "train.steps=1", "run.sample_tokens=0"]
    assert "tokenizer=auto" in lmexp(*tuning, status=2).stderr
    lmexp(*tuning, "tokenizer.size=400", "run.dir=tuned")
    lmexp(
        "fork",
        "run",
        "data.path=" + write_documents(tmp_path / "b.jsonl", prose(GREEK, 60)),
        "train.steps=5",
        "run.dir=fork",
    )
    for run in ("tuned", "fork"):
        assert load_tokenizer(tmp_path / run / "tokenizer").fingerprint == ours.fingerprint

    shutil.rmtree(tmp_path / "run")
    lmexp("export", "tuned", "out")
    theirs, sample = AutoTokenizer.from_pretrained(tmp_path / "out"), prose(LATIN, 1)[0] + " naïve\t日本語 12345 😀\n"
    assert theirs(sample)["input_ids"] == ours.encode([sample])[0].tolist() and len(theirs) == 400
    assert theirs.convert_tokens_to_ids(SPECIAL) == [397, 398, 399]
