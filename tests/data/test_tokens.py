import io

import numpy as np
import pytest

from lmexp.contracts import IGNORED
from lmexp.data import Bytes, Tokens
from lmexp.errors import UserError
from tests.data.support import joined, plain, write_lines

IDS = np.arange(100, 200)


def llmc(ids, count=None):
    return np.array([20240520, 1, count or len(ids), *[0] * 253], np.int32).tobytes() + ids.astype(np.uint16).tobytes()


def npy(ids):
    np.save(file := io.BytesIO(), ids)
    return file.getvalue()


@pytest.mark.parametrize(
    ("encode", "dtype"),
    [
        (lambda ids: ids.astype(np.uint16).tobytes(), None),
        (lambda ids: ids.astype(np.uint32).tobytes(), "uint32"),
        (lambda ids: ids.astype(np.int32).tobytes(), "int32"),
        (lambda ids: ids.astype(np.int64).tobytes(), "int64"),
        (llmc, None),
    ],
)
def test_shards_are_joined(encode, dtype, tmp_path):
    for number, ids in enumerate(np.split(IDS, [33, 35])):
        (tmp_path / f"{number}.bin").write_bytes(encode(ids))
    dataset = Tokens(path=str(tmp_path), dtype=dtype, seq_len=8, val_fraction=0.1).load(Bytes())
    assert (joined(dataset.train), joined(dataset.validation)) == (IDS[:90].tolist(), IDS[90:].tolist())
    assert dataset.largest_id == 199


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (IDS.astype(np.uint32).tobytes(), "looks like uint32"),
        (b"abc", "not a whole number"),
        (llmc(IDS, count=500), "500 tokens"),
        (b"", "is empty"),
        (b"\x93NUMPY\1\0", "damaged NumPy header"),
        (npy(IDS)[:-8], "100 tokens"),
        (npy(IDS / 2), "float64 values"),
        (npy(np.array([[1], [2, 3]], object)), "object values"),
        (npy(IDS.reshape(10, 10).T), "column by column"),
        (npy(np.append(IDS, IGNORED)), "holds -100"),
        (b"PK\3\4", "archive"),
        (b"<html>Not found</html>", "HTML"),
    ],
    ids=range(12),
)
def test_a_shard_that_would_be_misread_is_refused(contents, cause, tmp_path):
    (tmp_path / "a.bin").write_bytes(contents)
    with pytest.raises(UserError, match=cause):
        Tokens(path=str(tmp_path / "a.bin")).load(Bytes())


@pytest.mark.parametrize("stored", [IDS, IDS.astype(np.uint8), IDS.astype(">i4"), IDS.reshape(10, 10)])
def test_a_numpy_file_names_its_own_type(stored, tmp_path):
    (tmp_path / "a.NPY").write_bytes(npy(stored))
    assert joined(Tokens(path=str(tmp_path), seq_len=8, val_fraction=0).load(Bytes()).train) == IDS.tolist()


def test_a_numpy_file_beside_other_data_is_left_out_with_a_word(tmp_path):
    IDS.astype(np.uint16).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "offsets.npy", [0, 50])
    dataset = Tokens(path=str(tmp_path), seq_len=8, val_fraction=0).load(Bytes())
    assert joined(dataset.train) == IDS.tolist() and "offsets.npy" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("stored", "given"),
    [(stored, given) for stored in ("uint16", "uint32", "int64") for given in ("uint16", "uint32", "int64")]
    + [("int64", None), ("int64", "int32"), ("uint16", "int32")],
)
def test_ids_of_another_width_name_their_type(stored, given, tmp_path):
    IDS.astype(stored).tofile(tmp_path / "a.bin")
    source = Tokens(path=str(tmp_path), dtype=given, seq_len=8, val_fraction=0)
    if stored == given:
        assert joined(source.load(Bytes()).train) == IDS.tolist()
    else:
        with pytest.raises(UserError, match=f"set data.dtype={stored}"):
            source.load(Bytes())


@pytest.mark.parametrize("column", ["token_ids", "input_ids"])
def test_saved_rows_train_as_they_are(column, tmp_path):
    import datasets

    datasets.Dataset.from_dict({column: [[1, 2, 3, 4], [5, 6], [7]]}).save_to_disk(tmp_path)
    dataset = Tokens(path=str(tmp_path), seq_len=3, val_fraction=0).load(Bytes())
    assert plain(dataset.train) == [
        ([1, 2, 3], [2, 3, 4], [0, 1, 2], 3),
        ([5, 6, 0], [6, IGNORED, IGNORED], [0, 1, 0], 2),
    ]
    assert dataset.warnings == ("Rows dropped for having no target: 1 of 3 (33%).",)
    with pytest.raises(UserError, match=r"data\.seq_len=3"):
        Tokens(path=str(tmp_path), seq_len=2).load(Bytes())


def test_labels_and_padding_are_honoured(tmp_path):
    row = {"input_ids": [0, 1, 2, 3], "labels": [IGNORED, IGNORED, IGNORED, 3], "attention_mask": [0, 1, 1, 1]}
    dataset = Tokens(path=write_lines(tmp_path / "a.jsonl", [row]), seq_len=None, val_fraction=0).load(Bytes())
    assert plain(dataset.train) == [([1, 2, 3], [IGNORED, 3, IGNORED], [0, 1, 2], 3)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, "token_ids or input_ids"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, -1]}, "no token id"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "unshifted"),
        ({"input_ids": [1, 2], "labels": [1]}, "as long as"),
    ],
)
def test_a_malformed_row_is_named(row, cause, tmp_path):
    with pytest.raises(UserError, match=rf"a\.jsonl:1: .*{cause}"):
        Tokens(path=write_lines(tmp_path / "a.jsonl", [row])).load(Bytes())
