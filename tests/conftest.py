import os
import signal
from multiprocessing import forkserver
from pathlib import Path

import pytest

from lmexp.hardware.cpu import reset_allocator
from tests.experiments import small_experiment
from tests.harness import ROOT, Command

# Test processes share the cores, and threads that wait for each other then only spin.
os.environ["OMP_NUM_THREADS"] = "1"
# Under nohup every command would inherit an ignored SIGHUP. A handler, unlike that, is not passed on.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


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
