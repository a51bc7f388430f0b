"""Validation data that also trains is refused, whatever its file is like."""

import gzip
import json
import random
import re

import numpy as np
import pytest

from lmexp.data import Bytes, Chat, Mix, Preference, Prompts, Stdlib, Text, Tokens, load_tokenizer
from lmexp.data.overlap import check_fit_to_train
from lmexp.errors import UserError
from tests.data.support import write_documents, write_lines
from tests.experiments import WORDS
from tests.harness import read_metrics

REFUSED = "so val/loss would be a training loss"


def sentences(count, seed, words=WORDS):
    draw = random.Random(seed)
    return [" ".join(draw.choices(words, k=12)) + "." for _ in range(count)]


def check(source, tokenizer=None):
    return check_fit_to_train(source.load(tokenizer or Bytes()))


def written(path, content):
    path.write_bytes(content)
    return str(path)


COPIES = {
    "copy.jsonl": lambda texts: "".join(json.dumps({"text": each}) + "\n" for each in texts).encode(),
    "windows.txt": lambda texts: "\r\n".join(texts).encode("utf-8-sig"),
    "shuffled.txt.gz": lambda texts: gzip.compress("\n".join(sorted(texts)).encode()),
    "subset.csv": lambda texts: "\n".join(["text", *texts[100:110]]).encode(),
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_of_text_is_refused_and_other_text_is_not(tmp_path, tokenizer_folder, name, streaming):
    texts, tokenizer = sentences(200, 0), load_tokenizer(str(tokenizer_folder))
    train = {"path": write_documents(tmp_path / "train.jsonl", texts), "streaming": streaming}
    with pytest.raises(UserError, match=f"{REFUSED}.*data.val_path=null"):
        check(Text(**train, val_path=written(tmp_path / name, COPIES[name](texts))), tokenizer)
    assert check(Text(**train, val_path=written(tmp_path / name, COPIES[name](sentences(200, 1)))), tokenizer) == []


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("words", [WORDS, list("日本語中文字")], ids=["english", "chinese"])
def test_the_share_is_that_of_the_length_and_a_header_counts_once(tmp_path, streaming, words):
    seen, unseen, header = sentences(3000, 0, words), sentences(1900, 1, words), "All rights reserved. " * 5
    train = write_documents(tmp_path / "train.jsonl", [f"{header}\n{each}" for each in seen])
    held = write_documents(tmp_path / "held.jsonl", [f"{header}\n{each}" for each in seen[-100:] + unseen])
    [note] = check(Text(path=train, val_path=held, streaming=streaming, val_documents=2000))
    assert int(note.partition("%")[0]) == pytest.approx(5, abs=1)


def test_a_slice_of_a_shard_is_refused(tmp_path):
    ids = np.random.default_rng(0).integers(300, 50000, 300_000, np.uint16)
    train = written(tmp_path / "train.bin", ids[:200_000].tobytes())
    np.save(tmp_path / "slice.npy", ids[123_457:140_000].astype(np.int64))
    with pytest.raises(UserError, match=REFUSED):
        check(Tokens(path=train, val_path=str(tmp_path / "slice.npy")))
    assert check(Tokens(path=train, val_path=written(tmp_path / "rest.bin", ids[200_000:].tobytes()))) == []


EXAMPLES = {
    Chat: lambda text: {"prompt": text, "completion": "Yes."},
    Preference: lambda text: {"prompt": text, "chosen": " Yes.", "rejected": " No."},
    Prompts: lambda text: {"prompt": text},
    Tokens: lambda text: {"input_ids": list(text.encode())},
}


@pytest.mark.parametrize("source", EXAMPLES)
def test_examples_that_train_are_refused(tmp_path, source):
    rows = list(map(EXAMPLES[source], sentences(40, 0)))
    train = write_lines(tmp_path / "train.jsonl", rows[:30])
    for held in (train, written(tmp_path / "some.json", json.dumps(rows[20:10:-1]).encode())):
        with pytest.raises(UserError, match=REFUSED):
            check(source(path=train, val_path=held))
    assert check(source(path=train, val_path=write_lines(tmp_path / "rest.jsonl", rows[30:]))) == []


@pytest.mark.parametrize("streaming", [False, True])
def test_a_source_may_not_validate_on_what_another_trains_on(tmp_path, streaming):
    one, other = (write_documents(tmp_path / f"{seed}.jsonl", sentences(100, seed)) for seed in (0, 1))

    def mix(**first):
        return Mix(sources={"a": Text(**first), "b": Text(path=other, val_fraction=0, streaming=streaming)})

    assert check(mix(path=one)) == []
    with pytest.raises(UserError, match=r"100% of .* data.sources.a is also in data.sources.b's.*sources.a.val_path"):
        check(mix(path=one, val_path=other))
    with pytest.raises(UserError, match=r"data.sources.a.val_fraction=0"):
        check(mix(path=other))


def test_sources_may_share_a_file_that_repeats_itself(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", sentences(3, 0) * 40)
    [note] = check(Mix(sources={"a": Text(path=path), "b": Text(path=path, streaming=True)}))
    assert note.startswith("data.sources.a.path repeats itself: 100%")


def test_a_folder_that_would_be_read_only_in_small_part_is_refused(tmp_path):
    (tmp_path / "README.txt").write_text("This folder holds the corpus.")
    (tmp_path / "part-00000").write_text("text " * 2**18)
    with pytest.raises(UserError, match=r"part-00000.*most of data.path"):
        check(Text(path=str(tmp_path)))


def test_no_new_run_starts_on_a_copy_and_one_that_has_begun_goes_on(lmexp, small, monkeypatch):
    from lmexp import train

    path = next(each for each in small if each.startswith("data.path=")).partition("=")[2]
    leaky = [*small, f"data.val_path={path}", "train.steps=2", f"run.dir={lmexp.folder / 'run'}"]
    for command in ([], ["plan"], ["data"]):
        assert REFUSED in lmexp(*command, *leaky, status=2).stderr
    assert not (lmexp.folder / "run").exists()
    monkeypatch.setattr("lmexp.run.opening.check_fit_to_train", lambda _: [])
    train(*leaky, "train.stop_at=1")
    lmexp("resume", "run")
    last = read_metrics(lmexp.folder / "run", "val/loss")[-1]
    assert lmexp("eval", "run", "--json").json["val/loss"] == pytest.approx(last)


@pytest.mark.parametrize("source", [Text, Chat])
def test_a_file_that_repeats_itself_is_pointed_out(tmp_path, source):
    def notes(texts):
        records = ({"text": each} if source is Text else EXAMPLES[Chat](each) for each in texts)
        path = write_lines(tmp_path / f"{len(texts)}.jsonl", records)
        return check(source(path=str(path), val_fraction=0.1))

    texts = sentences(1000, 0)
    assert notes(texts) == []
    [note] = notes(texts + texts[:55])
    assert int(re.search(r"repeats itself: (\d+)%", note)[1]) == pytest.approx(52, abs=3)


def test_the_default_data_draws_no_warning():
    assert check(Stdlib()) == []
