import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from lmexp.data import Bytes, Text, read_records, read_text
from lmexp.data.io import readers
from lmexp.data.io.files import brief
from lmexp.errors import UserError
from tests.data.support import joined, write_documents

TEXTS = ['one, "two"; three', "日本語 😀\u2028same\x85line", "two\nlines\n\n${x} <|endoftext|>", "]"]
ROWS = [{"id": str(index), "text": text} for index, text in enumerate(TEXTS)]


def as_csv(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["id", "text"], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CLEAN = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False) + "\n",
    "array.jsonl": json.dumps(ROWS) + "\n",
    "a.csv": as_csv(","),
    "semicolons.CSV": as_csv(";"),
    "a.tsv": as_csv("\t"),
}
SAVED_AS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n \n" + text + "\n\n",
    "no final newline": lambda text: text.rstrip("\n"),
    "capitals": lambda text: text.replace('"text"', '"Text"').replace("text\n", "TEXT \n", 1),
}


def texts(path, **options):
    return [record.require("text") for record in read_records(path, **options)]


@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(name, tmp_path):
    folder = tmp_path / "my data, [v1]"
    folder.mkdir()
    for variant, change in SAVED_AS.items():
        (folder / name).write_bytes(change(CLEAN[name]).encode())
        assert texts(folder / name) == texts(folder) == texts(folder / "*.*") == TEXTS, variant


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files(suffix, compress, tmp_path):
    for name in ("a.jsonl", "a.json", "a.csv"):
        path = tmp_path / f"{name}.{suffix}"
        path.write_bytes(compress(CLEAN[name].encode()))
        assert texts(path) == TEXTS
        assert read_text(path) == CLEAN[name]
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(UserError, match="Cannot read"):
        texts(path)


def test_tables(tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    with pyarrow.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    for path in (tmp_path / "a.parquet", tmp_path / "a.arrow"):
        assert list(read_records(path)) == [(f"{path}:{number}", row) for number, row in enumerate(ROWS, 1)]


def test_saved_data_sets_and_a_repository_of_files(tmp_path, monkeypatch):
    import datasets

    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), dev=datasets.Dataset.from_list(ROWS[:1]))
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "dev": 1})
    assert texts(tmp_path / "saved") == texts(tmp_path / "saved/train") == TEXTS
    dataset = Text(path=str(tmp_path / "saved"), val_split="dev").load(Bytes())
    assert joined(dataset.validation) == [*TEXTS[0].encode(), 256]
    with pytest.raises(UserError, match="no split 'test', only: train, dev"):
        texts(tmp_path / "saved", split="test")

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="org/absent is neither a local path nor"):
        texts("org/absent")


def test_a_json_array_is_read_in_chunks_of_any_size(tmp_path, monkeypatch):
    rows = [*ROWS, {"text": "😀", "flag": False, "none": None, "number": -1.5e-10}]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    for size in range(1, 40):
        monkeypatch.setattr(readers, "CHUNK_CHARS", size)
        records = list(read_records(tmp_path / "a.json"))
        assert [record.fields for record in records] == rows
        assert [int(record.where.rpartition(":")[2]) for record in records] == [2, 6, 10, 14, 18]


def test_a_space_after_each_delimiter_and_a_stray_nul(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "a, b"\n2, c\0\n')
    assert texts(tmp_path / "a.csv") == ["a, b", "c\0"]


def test_a_literal_path_wins_over_a_glob(tmp_path):
    write_documents(tmp_path / "a1.jsonl", ["matched"])
    assert texts(tmp_path / "a[1].jsonl") == ["matched"]
    write_documents(tmp_path / "a[1].jsonl", ["literal"])
    assert texts(tmp_path / "a[1].jsonl") == ["literal"]


GOOD = b'{"text": "fine"}\n'
FAULTS = [
    ("a.jsonl", GOOD + b"\n" + b'{"text": "cut\n', r"a\.jsonl:3: this is not valid JSON"),
    ("a.jsonl", GOOD + b'"bare"\n', r"a\.jsonl:2: a record must be a JSON object"),
    ("a.jsonl", GOOD + b'{"body": "x", "id": 1}\n', r":2: there is no column 'text', only: 'body', 'id'.*data\.column"),
    ("a.jsonl", GOOD + b'{"text": 5}\n', r":2: the column 'text' holds 5"),
    ("a.jsonl", GOOD + b'{"text": "\\ud83d"}\n', r":2: .* half of a UTF-16 pair"),
    ("a.jsonl", GOOD + b'{"text": ' + b"[" * 100_000 + b"\n", r":2: .* limit of 100 levels"),
    ("a.json", GOOD + b'{"text": "a", "b": ' + b"[" * 100 + b"]" * 100 + b"}", r":2: .* limit of 100 levels"),
    ("a.jsonl", GOOD + '{"text": "café"}'.encode("cp1252"), r":2: this is not UTF-8"),
    ("a.json", b'[\n{"text": "a"},\n{"text": a}\n]', r"a\.json:3: this is not valid JSON"),
    ("a.json", b'[\n{"text": "a"},\n{"text": "b"}', r"a\.json:3: this is not valid JSON"),
    ("a.csv", b'id,text\n1,"two\nlines"\n2,no, quotes\n', r"a\.csv:4: this row has 3 fields"),
    ("a.csv", b'id,text\n1,"never closed\n2,b\n', r"a\.csv:2: this is not valid CSV"),
    ("a.csv", b"text,text\na,b\n", r"a\.csv:1: the header has two columns"),
    ("a.txt", "one\ncafé".encode("latin-1"), r"a\.txt:2: this is not UTF-8"),
    ("a.txt", "text".encode("utf-16"), "UTF-16"),
    ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
    ("a.txt", b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
    ("a.parquet", b"<html>Sign in</html>", "HTML page"),
    ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.parquet", b"PAR1 and no more", "not a valid parquet file"),
    ("a.bin", b"\1\0\2\0", "data=tokens"),
    ("a.txt", b"", r"a\.txt is empty"),
    ("a.txt", b"\xef\xbb\xbf \r\n", r"a\.txt is empty"),
    ("a.jsonl", b'{"text": null}\n', r"a\.jsonl is empty"),
    ("a.csv", b"text\n", r"a\.csv is empty"),
]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("name", "contents", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named_with_its_line(name, contents, message, streaming, tmp_path):
    (tmp_path / name).write_bytes(contents)
    path = str(tmp_path / name)
    with pytest.raises(UserError, match=message):
        Text(path=path, val_path=path, streaming=streaming).load(Bytes())


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'\n{"text": "'), ("a.json", b'[\n{"text": "'), ("a.csv", b"text\n")]
)
def test_an_endless_record_is_refused_at_the_limit(name, start, tmp_path):
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress(start) + gzip.compress(b"x" * 2**20) * 10_000)
    with pytest.raises(UserError, match=":2: this record is over the limit of 64 MiB"):
        texts(path)


def test_missing_files(tmp_path):
    for path in (tmp_path / "absent.txt", tmp_path / "*.txt", "absent/train.jsonl", ""):
        with pytest.raises(UserError, match=r"data\.path: there is no file at"):
            Text(path=str(path)).load(Bytes())
    with pytest.raises(UserError, match="has no file ending in"):
        texts(tmp_path)


def test_credentials_in_a_url_are_not_repeated():
    url = "https://me:hunter2@files.invalid/a.jsonl?token=hunter2"
    for read in (texts, read_text):
        with pytest.raises(UserError, match=r"https://files\.invalid/a\.jsonl") as refusal:
            read(url)
        assert "hunter2" not in str(refusal.value)
    assert "hunter2" not in brief(OSError(f"403 for {url} today"))


def test_an_arrow_file_that_is_rewritten_in_place_is_not_read_through_its_old_offsets(tmp_path):
    def write(texts):
        table = pyarrow.table({"text": texts})
        with pyarrow.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
            writer.write_table(table, max_chunksize=1)

    write(["a", "b", "c"])
    records = read_records(tmp_path / "a.arrow")
    assert next(records).fields == {"text": "a"}
    write(["x" * 999, "y" * 999, "z" * 999])
    assert [record.fields["text"] for record in records] == ["y" * 999, "z" * 999]
