"""The reference of keys and flags is generated, and must be current and whole."""

import re
import shutil

import pytest

from docs import generate_reference as reference
from lmexp.commands import common
from lmexp.config import compose
from lmexp.config.schema import check_group
from lmexp.dotted_keys import flatten


@pytest.mark.parametrize("path", reference.PAGES, ids=lambda path: path.name)
def test_the_page_is_current(path):
    assert path.read_text(encoding="utf-8") == reference.PAGES[path](), "Run `python docs/generate_reference.py`."


def test_each_key_of_a_checked_config_is_listed():
    config = compose(["objective=cross_entropy", "adapter=lora", "sync=[diloco,sparta]", "model/mlp=moe", "eval=piqa"])
    config |= {group: check_group(group, config[group]) for group in ("model", "objective", "sync", "eval")}
    listed = re.findall(r"`([\w.]+)`", reference.keys_page())
    keys = {key for key in flatten(config) if not key.endswith("_")} - {"precision", "quantize"}  # these are groups
    assert keys - set(listed) == set()


@pytest.mark.parametrize(
    ("file", "comment", "key"),
    [
        ("config", "patience: null", "train.patience"),
        ("adapter/lora", "rank: 16", "adapter.rank"),
        ("objective/cross_entropy", "(?=# key z_loss)", "objective.z_loss"),
        ("model/modern", "(?=# key attention.key_offset)", "model.attention.key_offset"),
    ],
)
def test_a_key_needs_a_meaning(file, comment, key, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "CONF", shutil.copytree(reference.CONF, tmp_path / "conf"))
    path = reference.CONF / f"{file}.yaml"
    path.write_text(re.sub(f"({comment}).*", r"\1", path.read_text()))
    with pytest.raises(reference.UndescribedError, match=key):
        reference.keys_page()


def test_a_flag_needs_a_meaning(monkeypatch):
    monkeypatch.setattr(common, "add_weights", lambda command: command.add_argument("--bare"))
    with pytest.raises(reference.UndescribedError, match="--bare"):
        reference.commands_page()
