import os

import pytest

from lmexp.contracts import RunInfo
from tests.loggers.wandb_server import Server


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    config = {"seed": 3, "optimizer": {"lr": 0.02}, "run": {"name": "<b>x</b>"}}
    return RunInfo("abc123", "tiny-1M", "sweep", tmp_path / "run", config, step=0)


@pytest.fixture
def wandb_server(tmp_path, monkeypatch):
    """A stand-in server, and an environment in which wandb knows no other address and no real login."""
    server = Server()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    environment = {
        "WANDB_BASE_URL": server.url,
        "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": server.url,
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_API_KEY": "5ec2e7" * 6 + "0000",
        "NO_PROXY": "127.0.0.1",
    }
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        environment[name] = str(tmp_path / name.lower())
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    yield server
    server.shutdown()
    server.server_close()
