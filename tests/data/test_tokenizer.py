import json
import shutil
import subprocess
import sys

import pytest

from lmexp.data import Bytes, Chars, HuggingFace, load_tokenizer, tokenizer_node
from lmexp.errors import UserError

TEXT = "naïve  café\t日本語 😀\n\u2028 ${x} ▁ ."


@pytest.mark.parametrize("make", [Bytes, lambda: Chars("".join(sorted(set(TEXT))))])
def test_transformers_reads_a_saved_tokenizer(make, tmp_path):
    from transformers import AutoTokenizer

    ours = make()
    ours.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    [ids] = ours.encode([TEXT])
    assert theirs(TEXT)["input_ids"] == ids.tolist()
    assert theirs.decode(ids.tolist()) == ours.decode(ids) == TEXT
    assert (theirs.eos_token_id, len(theirs)) == (ours.separator_id, ours.vocab_size)
    assert ours.byte_lengths()[ids].sum() == len(TEXT.encode())
    assert ours.byte_lengths()[ours.separator_id] == 0
    assert load_tokenizer(tmp_path).fingerprint == ours.fingerprint


def test_saving_and_loading_import_neither_torch_nor_transformers(tmp_path):
    script = """if True:
        import sys
        from lmexp.data import Bytes, Chars, load_tokenizer
        for tokenizer in (Bytes(), Chars("ab")):
            tokenizer.save(sys.argv[1])
            assert type(load_tokenizer(sys.argv[1])) is type(tokenizer)
        assert not {"torch", "transformers", "datasets"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_a_hugging_face_tokenizer_equals_the_original(tokenizer_folder, tmp_path):
    from transformers import AutoTokenizer

    ours, theirs = HuggingFace(str(tokenizer_folder)), AutoTokenizer.from_pretrained(tokenizer_folder)
    text = TEXT.replace("▁", "")
    [ids] = ours.encode([text])
    start = [] if ours.start_id is None else [ours.start_id]
    assert start + ids.tolist() == theirs(text)["input_ids"]
    assert ours.byte_lengths()[ids].sum() == len(ours.decode(ids).encode())
    ours.save(tmp_path)
    assert load_tokenizer(tmp_path).fingerprint == ours.fingerprint != Bytes().fingerprint


def test_a_spelled_special_token_is_text_unless_asked_for(tokenizer_folder):
    tokenizer = HuggingFace(str(tokenizer_folder))
    assert tokenizer.separator_id not in tokenizer.encode(["a</s>b"])[0]
    assert tokenizer.separator_id in tokenizer.encode_special(["a</s>b"])[0]


def test_a_lone_tokenizer_file_gets_its_separator(tokenizer_folders, tmp_path):
    path = tmp_path / "mine.json"
    path.write_bytes((tokenizer_folders["pieces"] / "tokenizer.json").read_bytes())
    assert (HuggingFace(str(path)).start_id, HuggingFace(str(path)).separator_id) == (0, 1)


def test_a_saved_tokenizer_that_was_overwritten_is_read_as_it_is_now(tokenizer_folders, tmp_path):
    Bytes().save(tmp_path)
    shutil.copytree(tokenizer_folders["pieces"], tmp_path, dirs_exist_ok=True)
    expected = HuggingFace(str(tokenizer_folders["pieces"])).encode([TEXT])[0]
    assert load_tokenizer(tmp_path).encode([TEXT])[0].tolist() == expected.tolist()


def test_nodes_of_saved_tokenizers(tmp_path):
    Chars("ab$").save(tmp_path)
    assert tokenizer_node(str(tmp_path)) == {"_target_": "lmexp.data.Chars", "alphabet": "ab$"}
    Bytes().extended("{{ messages }}", ["<|end|>"]).save(tmp_path)
    node = tokenizer_node(str(tmp_path))
    assert node.pop("_target_") == "lmexp.data.load_tokenizer"
    assert (load_tokenizer(**node).vocab_size, load_tokenizer(**node).chat_template) == (258, "{{ messages }}")
    assert tokenizer_node("org/model") == {"_target_": "lmexp.data.HuggingFace", "name": "org/model"}


@pytest.mark.parametrize("method", ["encode", "encode_special"])
def test_an_unknown_character_is_named(method):
    with pytest.raises(UserError, match="'é' is not in"):
        getattr(Chars("caf"), method)(["café"])


def test_what_is_not_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    for name in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(UserError, match=r"tokenizer\.name"):
            HuggingFace(str(name))
    Bytes().save(tmp_path)
    (tmp_path / "lmexp_tokenizer.json").write_text('{"format_version": 99, "kind": "bytes"}')
    with pytest.raises(UserError, match="format 99"):
        load_tokenizer(tmp_path)
