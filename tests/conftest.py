import os
import signal
from multiprocessing import forkserver
from pathlib import Path

import pytest

from lmexp.hardware.cpu import reset_allocator
from tests.experiments import small_experiment
from tests.harness import ROOT, Command
from tests.loggers.wandb_server import Server

pytest.register_assert_rewrite("tests.tuning.support")
# Test processes share the cores, and threads that wait for each other then only spin.
os.environ["OMP_NUM_THREADS"] = "1"
# Or each process that compiles would first build and load a probe for every instruction set that the CPU lists.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# Under nohup every command would inherit an ignored SIGHUP. A handler, unlike that, is not passed on.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


collect_ignore = ["test_imports.py"]  # `make lint` runs it


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames or item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.full)


@pytest.fixture(autouse=True, scope="session")
def token_cache(tmp_path_factory):
    os.environ["LMEXP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def fork_server():
    """It looks for `tests.preload` in its working directory, and does without in silence."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        forkserver.ensure_running()


@pytest.fixture(autouse=True)
def plain_allocator():
    """A test that trains in this process has glibc keep all that it frees."""
    yield
    reset_allocator()


@pytest.fixture(scope="session")
def real_data():
    """The folder of public files that some tests read."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("LMEXP_TEST_DATA", default)).resolve()
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("LMEXP_REQUIRE_TEST_DATA") else pytest.skip
        give_up(f"real data is absent: LMEXP_TEST_DATA={folder} is not a folder")
    return folder


@pytest.fixture
def lmexp(tmp_path):
    """The real command, run in the test's own folder."""
    return Command(tmp_path)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Overrides for a run of a second or two."""
    return small_experiment(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def one_process(tmp_path_factory, small):
    """The folder of the one-process run with these overrides, trained once."""
    lmexp, runs = Command(tmp_path_factory.mktemp("reference")), {}

    def reference(*overrides):
        if overrides not in runs:
            runs[overrides] = lmexp.folder / str(len(runs))
            lmexp(*small, *overrides, "parallel=single", f"run.dir={runs[overrides]}")
        return runs[overrides]

    return reference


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
