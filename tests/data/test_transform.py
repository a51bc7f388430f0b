"""`data.transform`, through two ideas, against files that were transformed beforehand by plain Python."""

import gzip
import random
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pyarrow.parquet
import pytest

from lmexp.compare.measurement import UnlikeError, check_alike
from lmexp.config import build
from lmexp.data import Bytes, Chars, Chat, HuggingFace, LargerDigit, Mix, Preference, Prompts, Text, Tokens
from lmexp.errors import UserError
from tests.data.support import joined, plain, read_on_ranks, write_documents, write_lines
from tests.experiments import SGD, assert_close

IDEAS = Path(__file__).parents[2] / "multirun_examples" / "ideas"
MARKED = re.compile(r"<\|fim_prefix\|>(.*)<\|fim_suffix\|>(.*)<\|fim_middle\|>(.*)", re.DOTALL)
TEXTS = [f"{number} é\n" + ("menu\n" * 5 if number % 3 == 0 else f"x{number}\ny\n") for number in range(200)]


@pytest.fixture
def ideas(monkeypatch):
    monkeypatch.syspath_prepend(IDEAS)
    yield __import__("fill_in_the_middle").FillInTheMiddle, __import__("repetition_filter").few_repeats
    del sys.modules["fill_in_the_middle"], sys.modules["repetition_filter"]


@pytest.fixture
def corpus(tmp_path):
    return write_documents(tmp_path / "corpus.jsonl", TEXTS)


def documents_of(ids):
    return Bytes().decode(ids).split("<|endoftext|>")[:-1]


def streamed(dataset, rows=400):
    """The distinct documents of a stream that has one reader."""
    read, _ = read_on_ranks(dataset.train, rows, batch_size=1)
    return set(documents_of([read[0][0][0], *(id_ for row in read for id_ in row[1])]))


def unchanged(record):
    return record


def test_fill_in_the_middle_moves_a_span_of_each_chosen_document(ideas, corpus):
    found = documents_of(joined(Text(path=corpus, val_fraction=0, transform=ideas[0]).load(Bytes()).train))
    parts = [MARKED.fullmatch(each) for each in found]
    assert [each[1] + each[3] + each[2] if each else text for each, text in zip(parts, found, strict=True)] == TEXTS
    assert 75 < sum(map(bool, parts)) < 125 and len({len(each[1]) for each in parts if each}) > 10


@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz", "parquet"])
def test_draws_follow_the_record_through_any_format_and_a_stream(ideas, corpus, tmp_path, form):
    def both(record, rng):
        return ideas[1](record) and ideas[0]()(record, rng)

    expected = set(documents_of(joined(Text(path=corpus, val_fraction=0, transform=both).load(Bytes()).train)))
    path = tmp_path / f"other.{form}"
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS[::-1]}), path)
    else:
        path.write_bytes((gzip.compress if "gz" in form else bytes)(Path(corpus).read_bytes()))
    options = {"path": str(path), "val_fraction": 0, "transform": both, "streaming": True, "shuffle_buffer": 7}
    assert streamed(Text(shards=1, **options).load(Bytes())) == expected and len(expected) == 133
    train = Text(shards=4, seq_len=16, **options).load(Bytes()).train
    first, cursor = read_on_ranks(train, 30, batch_size=4, ranks=2)
    rest, _ = read_on_ranks(train, 130, batch_size=4, ranks=4, cursor=cursor)
    assert first + rest == read_on_ranks(train, 160, batch_size=4)[0]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_filter_validates_on_the_baselines_text_and_never_trains_on_it(ideas, corpus, streaming):
    source = partial(Text, path=corpus, val_fraction=0.2, streaming=streaming, shards=1)
    baseline, variant = source().load(Bytes()), source(transform=ideas[1]).load(Bytes())
    assert plain(variant.validation) == plain(baseline.validation)
    assert variant.fingerprints["validation"] == baseline.fingerprints["validation"]
    assert variant.fingerprints["train"] != baseline.fingerprints["train"]
    if streaming:
        assert streamed(variant) == {text for text in streamed(baseline) if "menu" not in text}
        return
    *whole, cut = documents_of([*joined(baseline.train), 256])
    kept = [text for text in [*whole, cut] if text and text.count("menu") < 3]
    assert documents_of(joined(variant.train)) == kept
    assert variant.statistics["dropped_by_transform"] == 54 and "transform has left out: 54 of" in variant.warnings[0]


def test_one_long_file_is_cut_where_the_baseline_cuts_it(tmp_path, tokenizer_folder):
    text = " ".join(random.Random(0).choices(["wrap", "the", "text", "naïve\n"], k=30_000))
    (path := tmp_path / "book.txt").write_text(text)
    tokenizer = HuggingFace(str(tokenizer_folder))
    baseline, variant = (Text(path=str(path), transform=each).load(tokenizer) for each in (None, unchanged))
    assert variant.fingerprints["validation"] == baseline.fingerprints["validation"]
    ours, theirs = joined(variant.train), joined(baseline.train)
    assert abs(len(ours) - len(theirs)) < 4 and ours[: len(theirs) - 2] == theirs[:-2]


@pytest.mark.parametrize("source", [Chat, Preference, Prompts])
@pytest.mark.parametrize("apart", [False, True])
def test_examples_are_those_of_a_file_transformed_beforehand(tmp_path, source, apart):
    def change(record):
        return record | {"prompt": "Be brief. " * 9 + record["prompt"]} if int(record["prompt"][1:]) % 2 else None

    columns = {Chat: {"completion": "yes"}, Preference: {"chosen": " yes", "rejected": " no"}, Prompts: {}}[source]
    labelled = source is not Prompts  # rows that the source itself drops move the cut's record
    rows = [{"prompt": f"q{n}", **columns, **({"label": n > 9} if labelled else {})} for n in range(50)]
    cut = 42 if labelled else 40
    options = {"seq_len": "auto", "hold_out_first": True, "val_fraction": 0.2}
    held = write_lines(tmp_path / "held.jsonl", rows[cut:])
    beforehand = write_lines(tmp_path / "beforehand.jsonl", filter(None, map(change, rows[:cut])))
    expected = source(path=beforehand, val_path=held, **options).load(Bytes())
    options |= {"path": write_lines(tmp_path / "all.jsonl", rows[: cut if apart else None])}
    options |= {"val_path": held if apart else None}
    baseline, variant = (source(transform=each, **options).load(Bytes()) for each in (None, change))
    assert plain(variant.train) == plain(expected.train) and plain(variant.validation) == plain(expected.validation)
    assert variant.fingerprints["validation"] == baseline.fingerprints["validation"]
    assert any("transform has left out" in each for each in variant.warnings)


def test_validation_that_the_transform_has_changed_is_not_ranked(corpus, tmp_path):
    def measured(dataset, **data):
        return {"data": data}, dataset.fingerprints | {"tokenizer": dataset.tokenizer.fingerprint}

    def upper(record):
        return {"text": record["text"].upper()}

    runs = {"baseline": measured(Text(path=corpus).load(Bytes()))}
    node = {"_target_": "mine.upper"}
    fitted = Text(path=corpus, transform=upper).load(Chars())
    check_alike(runs | {"variant": measured(fitted, transform=node)}, "val/bits_per_byte", "")
    for tokenizer, metric in (Bytes(), "val/loss"), (Chars(), "val/bits_per_byte"):
        variant = Text(path=corpus, transform=upper, val_transform=upper).load(tokenizer)
        with pytest.raises(UnlikeError):
            check_alike(runs | {"variant": measured(variant, val_transform=node)}, metric, "")
    pairs = write_lines(
        tmp_path / "pairs.jsonl", [{"prompt": f"q{n}", "chosen": "a", "rejected": "b"} for n in range(9)]
    )
    as_chats = Preference(path=pairs, transform=lambda record: record | {"system": "Be brief."}).load(Bytes())
    assert as_chats.fingerprints["validation"] != Preference(path=pairs).load(Bytes()).fingerprints["validation"]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_filter_beside_a_change_of_format_reads_any_column(tmp_path, streaming):
    def as_text(record):
        return {"text": f"{record['title']}: {record['score']}"}

    def good(record):
        return as_text(record) if record["score"] % 2 else None

    path = str(tmp_path / "table.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"title": ["title"] * 100, "score": range(100)}), path)
    source = partial(Text, path=path, streaming=streaming, shards=1, val_transform=as_text)
    baseline, variant = (source(transform=each).load(Bytes()) for each in (as_text, good))
    assert variant.fingerprints["validation"] == baseline.fingerprints["validation"]
    found = streamed(variant, 20) if streaming else set(documents_of(joined(variant.train)))
    assert found == {f"title: {score}" for score in range(1, 95, 2)}


def test_a_mix_gives_its_transform_to_each_source_or_each_has_its_own(ideas, corpus):
    fim = {"_target_": "fill_in_the_middle.FillInTheMiddle", "rate": 1.0}
    text = {"_target_": "lmexp.data.Text", "path": corpus}
    sources = {"a": text | {"transform": fim}, "b": text | {"streaming": True}}
    for shared, changed in (None, {"a"}), (fim, {"a", "b"}):
        mix = build({"_target_": "lmexp.data.Mix", "sources": sources, "transform": shared}).load(Bytes())
        firsts = {name: read_on_ranks(each.train, 1, batch_size=1)[0][0][0] for name, each in mix.sources.items()}
        assert {name for name, ids in firsts.items() if "fim_" in Bytes().decode(ids)} == changed
    with pytest.raises(UserError, match=r"data\.sources\.ids takes no transform"):
        Mix(sources={"ids": Tokens(path=corpus)}, transform=unchanged).load(Bytes())


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda record: record if "x7" not in record["text"] else 1 / 0, r"jsonl:8: .*test_transform.py:\d+: ZeroDiv"),
        (lambda record: True, r"corpus.jsonl:1: data.transform returned True"),
        (lambda record: None, r"data.transform leaves no record"),
        (lambda record: record if random.random() < 0.5 else None, r"two results for one record"),
    ],
)
def test_a_faulty_transform_is_refused_before_launch(corpus, streaming, transform, message):
    with pytest.raises(UserError, match=message):
        Text(path=corpus, streaming=streaming, transform=transform).load(Bytes())


def test_removing_duplicates_needs_the_cache(tmp_path):
    class Distinct:
        def __init__(self):
            self.seen = Counter()

        def __call__(self, record):
            self.seen[record["text"]] += 1
            return record if self.seen[record["text"]] == 1 else None

    path = write_documents(tmp_path / "twice.jsonl", ["a", "b", None, "a", "c", "b"])
    source = partial(Text, path=path, val_fraction=0, transform=Distinct)
    assert joined(source().load(Chars()).train) == [0, 3, 1, 3, 2, 3]
    with pytest.raises(UserError, match=r"data\.streaming=false"):
        source(streaming=True, max_bad_rows=9).load(Bytes())


def test_made_up_prompts_take_a_transform():
    dataset = LargerDigit(transform=lambda record: record if record["answer"] == "9" else None).load(Bytes())
    assert {row.record.get("answer") for row in dataset.train} == {"9"}
    assert dataset.fingerprints["validation"] == LargerDigit().load(Bytes()).fingerprints["validation"]


def test_no_edit_is_served_the_old_cache(small, lmexp):
    (mine := lmexp.folder / "mine").mkdir()
    files = {
        "tag.py": "def tag(record, words):\n    import mark\n    return {'text': 'A' + mark.B + open(words).read()}",
        "mark.py": "B = 'B'",
        "words.txt": "C",
    }
    for name, text in files.items():
        (mine / name).write_text(text)
    command = "data", "--json", "--config-dir", "mine", *small, "data.transform._target_=tag.tag"
    edits = [("tag.py", "", "", "ABC"), ("tag.py", "'A'", "'a'", "aBC"), ("mark.py", "'B'", "'b'", "abC")]
    for name, old, new, expected in [*edits, ("words.txt", "C", "c", "abc")]:
        (mine / name).write_text(files[name].replace(old, new))
        row = lmexp(*command, "data.transform.words=mine/words.txt").json["rows"][0]
        assert expected in Bytes().decode(row["input_ids"])


def test_a_notebooks_transform_is_known_by_the_objects_that_it_uses(corpus, monkeypatch):
    cell = {"__name__": "__main__"}
    exec("def hide(record): return {'text': PATTERN.sub('_', record['text'])}", cell)
    for word, other in ("menu", "é"), ("é", "menu"):
        cell["PATTERN"] = re.compile(word)
        text = Bytes().decode(joined(Text(path=corpus, transform=cell["hide"]).load(Bytes()).train))
        assert word not in text and other in text


def test_records_that_need_the_transform_to_validate_say_so(lmexp):
    write_lines(lmexp.folder / "rows.jsonl", [{"body": text} for text in TEXTS])
    (lmexp.folder / "body.py").write_text("def as_text(record): return {'text': record['body']}")
    command = "data", "--config-dir", ".", "data=text", "data.path=rows.jsonl", "data.transform._target_=body.as_text"
    advice = "data.val_transform=${data.transform}"
    assert advice in lmexp(*command, status=2).output
    assert lmexp(*command, advice, "--json").json["statistics"]["documents"] == len(TEXTS)


@pytest.mark.full
def test_a_stream_trains_alike_on_two_ranks_and_resumes_with_the_runs_copy_of_its_transform(lmexp, small):
    (mine := lmexp.folder / "mine").mkdir()
    (file := mine / "moving.py").write_text((IDEAS / "fill_in_the_middle.py").read_text())
    command = [*small, *SGD, "data.streaming=true", "data.shards=4", "train.steps=6", "--config-dir", "mine"]
    command += ["data.transform._target_=moving.FillInTheMiddle"]
    lmexp(*command, "run.dir=one")
    lmexp(*command, "run.dir=two", "parallel=ddp", "train.stop_at=3")
    file.write_text(file.read_text().replace("size=2", "size=(2,)"))
    assert "training data has changed" in lmexp("resume", "two", "--config-dir", "mine", status=2).output
    lmexp("resume", "two", "parallel=single")
    assert_close(lmexp.folder / "two", lmexp.folder / "one", 1e-5)


@pytest.mark.full
def test_a_sweep_ranks_both_ideas_against_the_baseline(lmexp, small, corpus):
    command = [*small, f"data.path={corpus}", "train.steps=2", "--config-dir", str(IDEAS)]
    lmexp("-m", *command, "data/transform=none,fim,few_repeats", "run.dir=sweep")
    table = lmexp("compare", "sweep").output
    assert all(f"data/transform={name}" in table for name in ("none", "fim", "few_repeats")), table
