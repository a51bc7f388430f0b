import pytest

from lmexp.contracts import RunInfo


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    config = {"seed": 3, "optimizer": {"lr": 0.02}, "run": {"name": "<b>x</b>"}}
    return RunInfo("abc123", "tiny-1M", "sweep", tmp_path / "run", config, step=0)
