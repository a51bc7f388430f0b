import itertools
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from lmexp.contracts import IGNORED
from lmexp.data import Bytes, Chars, HuggingFace, Stdlib, Text, load_tokenizer
from lmexp.data.rows import TextRows
from lmexp.data.sources.text import _split
from lmexp.data.tokenizers import encoding
from lmexp.errors import UserError
from tests.data.support import joined, plain, sample_text, seeded, write_documents


def test_tiny_shakespeare(real_data, tmp_path):
    path = real_data / "text/tinyshakespeare.txt"
    source = Text(path=str(path), val_fraction=0.1, seq_len=64)
    dataset = source.load(Chars())
    text, tokenizer = path.read_text(), dataset.tokenizer
    assert tokenizer.resolved_config == {"alphabet": "".join(sorted(set(text)))}
    assert tokenizer.vocab_size == 66
    cut = int(0.9 * (len(text) + 1))
    assert tokenizer.decode(joined(dataset.validation)) == text[cut:] + "<|endoftext|>"
    assert dataset.tokens_per_epoch == cut - 1
    tokenizer.save(tmp_path)
    assert source.load(load_tokenizer(tmp_path)).fingerprints == dataset.fingerprints


def test_documents_are_framed_and_joined(tokenizer_folder, tmp_path):
    texts = ["one </s> two", " three\n", "日本語"]
    tokenizer = HuggingFace(str(tokenizer_folder))
    path = write_documents(tmp_path / "a.jsonl", [*texts, None, " "])
    dataset = Text(path=path, seq_len=5, val_fraction=0).load(tokenizer)
    reference = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    reference.encode_special_tokens = True
    assert joined(dataset.train) == [id_ for text in texts for id_ in [*reference.encode(text).ids, 1]]
    assert dataset.largest_id == max(joined(dataset.train))
    assert not dataset.validation
    assert dataset.warnings == ("Empty documents left out: 2 of 5 (40%).",)
    meant = Text(path=path, val_fraction=0, parse_special_tokens=True).load(tokenizer)
    assert joined(meant.train).count(1) == len(texts) + 1


@pytest.mark.parametrize("text", [sample_text(), "日本語" * 3000, " " * 7000 + "x", "a</s>" * 2000], ids=range(4))
def test_cutting_a_long_document_changes_no_token(text, tokenizer_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_CHARS", 2500)
    (tmp_path / "a.txt").write_text(text)
    source = Text(path=str(tmp_path / "a.txt"), val_fraction=0, parse_special_tokens=True)
    reference = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    assert joined(source.load(HuggingFace(str(tokenizer_folder))).train) == [*reference.encode(text).ids, 1]


@seeded
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=12), st.integers(1, 9), st.lists(st.integers(1, 40), max_size=3)
)
def test_isolated_rows_hold_each_pair_within_a_document_once(lengths, seq_len, cuts):
    documents = [[*range(100 * number + 1, 100 * number + 1 + length), 0] for number, length in enumerate(lengths)]
    tokens = np.concatenate(documents)
    arrays = [array for array in np.split(tokens, sorted(cuts)) if len(array)]
    pairs = []
    for row in TextRows(arrays, range(len(tokens)), seq_len, boundary_id=0):
        assert len(row.input_ids) == len(row.targets) == len(row.positions) == seq_len
        assert (row.targets[row.tokens :] == IGNORED).all()
        for at in range(row.tokens):
            starts_anew = at == 0 or row.input_ids[at - 1] == 0
            assert row.positions[at] == (0 if starts_anew else row.positions[at - 1] + 1)
        pairs += [pair for pair in zip(row.input_ids, row.targets, strict=True) if pair[1] != IGNORED]
    assert pairs == [pair for document in documents for pair in itertools.pairwise(document)]


def test_a_file_saved_on_windows_is_the_same_data(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\ntwo\n" * 20)
    (tmp_path / "b.txt").write_bytes(b"\xef\xbb\xbf" + b"one\r\ntwo\r\n" * 20)
    clean, windows = (Text(path=str(tmp_path / name)).load(Bytes()) for name in ("a.txt", "b.txt"))
    assert plain(clean.train) == plain(windows.train)
    assert clean.fingerprints == windows.fingerprints


def test_a_folder_says_what_it_leaves_out(tmp_path):
    for name in ("b.txt", "a/z.txt", "held.txt", "notes.md", ".hidden/c.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    dataset = Text(path=str(tmp_path), val_path=str(tmp_path / "held.txt")).load(Bytes())
    assert joined(dataset.train) == [*b"a/z.txt", 256, *b"b.txt", 256]
    assert joined(dataset.validation) == [*b"held.txt", 256]
    assert "notes.md" in dataset.warnings[0]
    assert "because they validate: 1" in dataset.warnings[1]


def test_too_little_data_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(UserError, match="too small"):
        Text(path=str(tmp_path / "a.txt")).load(Bytes())


def test_stdlib_holds_out_whole_files():
    train, validation = _split(Path(sysconfig.get_path("stdlib")))
    assert not set(train) & set(validation)
    assert not any("site-packages" in file for file in train + validation)
    dataset = Stdlib().load(Bytes())
    assert joined(dataset.validation) == [id_ for file in validation for id_ in [*Path(file).read_text().encode(), 256]]
    assert 190_000 < dataset.statistics["validation_tokens"] < 230_000 < dataset.tokens_per_epoch / 10
