from pathlib import Path

import pytest
from omegaconf import OmegaConf

from lmexp.errors import UserError
from lmexp.store.files import read_yaml

SCALARS = "a: [1e3, 1e-5, 1_000, 0x10, 1:30, .inf, no, ~, 2026-01-01, '1e3', '???', é😀]\nb: &b {c: 1}\nd: {<<: *b}\n"


def test_a_config_reads_as_omegaconf_reads_it(tmp_path):
    (tmp_path / "scalars.yaml").write_text(SCALARS, encoding="utf-8")
    (tmp_path / "empty.yaml").touch()
    for path in [*tmp_path.glob("*.yaml"), Path(__file__).parents[1] / "stored/v1/chat/config.yaml"]:
        assert repr(read_yaml(path)) == repr(OmegaConf.to_container(OmegaConf.load(path)))


@pytest.mark.parametrize(
    "text", ["a: 1\na: 2", "a: &a [*a]", "a: " + "[" * 100_000, "a: !!set {b}", "a: [", "a: \0"], ids=range(6)
)
def test_what_is_no_config_is_refused(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match="Cannot read"):
        read_yaml(tmp_path / "config.yaml")
