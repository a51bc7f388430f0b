import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from lmexp.data import Bytes, Chat
from tests.data.support import sample_text, write_lines


@pytest.fixture
def load(tmp_path):
    """Chat rows as a data set, one conversation to a row."""

    def load(rows, tokenizer=None, **options):
        options = {"seq_len": None, "pack": False, "val_fraction": 0, "template": "chatml"} | options
        return Chat(path=write_lines(tmp_path / "chat.jsonl", rows), **options).load(tokenizer or Bytes())

    return load


@pytest.fixture(scope="session")
def tokenizer_folders(tmp_path_factory):
    """Small tokenizers of the two common designs: GPT-2's, and Llama 2's with its start token."""
    byte_level = tokenizers.Tokenizer(models.BPE())
    byte_level.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    byte_level.decoder, byte_level.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    byte_level.train_from_iterator([sample_text()], trainer)

    pieces = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", "</s>"], show_progress=False)
    pieces.train_from_iterator(sample_text().splitlines(), trainer)
    state = json.loads(pieces.to_str())
    state["model"]["vocab"] |= {f"<0x{byte:02X}>": 400 + byte for byte in range(256)}
    pieces = tokenizers.Tokenizer.from_str(json.dumps(state | {"pre_tokenizer": None}))
    pieces.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    pieces.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    pieces.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])

    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
    }
    folders = {}
    for name, tokenizer in {"byte_level": byte_level, "pieces": pieces}.items():
        folders[name] = tmp_path_factory.mktemp(name)
        tokenizer.save(str(folders[name] / "tokenizer.json"))
        (folders[name] / "tokenizer_config.json").write_text(json.dumps(config))
    return folders


@pytest.fixture(params=["byte_level", "pieces"])
def tokenizer_folder(request, tokenizer_folders):
    return tokenizer_folders[request.param]
