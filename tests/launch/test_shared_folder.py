"""The run's folder on a cluster's file system, whose faults are stood in for."""

import errno
import fcntl
import os
import shutil
import time
from pathlib import Path

import pytest

from lmexp.errors import RunError, UserError
from lmexp.store import lock
from lmexp.store.lock import LOCK, await_folder, check_lock, writer_lock, writer_of, writing_as
from tests.experiments import wait_until
from tests.harness import FORKS


def refuse_flock(*_, code=errno.ENOSYS):
    raise OSError(code, os.strerror(code))


def hold_without_flock(folder):
    fcntl.flock = refuse_flock
    with writer_lock(folder):
        (folder / "held").touch()
        time.sleep(600)


@pytest.mark.full
@pytest.mark.parametrize("elsewhere", [False, True], ids=["this_node", "another_node"])
def test_without_flock_a_live_writer_blocks_and_a_dead_one_does_not(tmp_path, monkeypatch, elsewhere):
    holder = FORKS.Process(target=hold_without_flock, args=(tmp_path,), daemon=True)
    holder.start()
    wait_until((tmp_path / "held").exists)
    monkeypatch.setattr(fcntl, "flock", lambda *_: refuse_flock(code=errno.ENOLCK))
    if elsewhere:
        monkeypatch.setattr(lock.socket, "gethostname", lambda: "another")
    with pytest.raises(UserError, match="Another process"), writer_lock(tmp_path):
        pass
    holder.kill()
    holder.join()
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1 if elsewhere else 600)
    with writer_lock(tmp_path):
        check_lock(tmp_path)
    assert (tmp_path / LOCK).read_text() == ""


def test_a_writer_knows_when_its_folder_is_gone_or_anothers(tmp_path):
    folder = tmp_path / "run"
    with writer_lock(folder):
        first = writer_of(folder)
        check_lock(folder / "checkpoints" / "step_1")
        shutil.rmtree(folder)
        with pytest.raises(RunError, match="no longer this run's"):
            check_lock(folder / "metrics.jsonl")
        check_lock(tmp_path / "elsewhere")
        with writer_lock(folder):
            check_lock(folder)
            with writing_as(first, folder), pytest.raises(RunError, match="no longer this run's"):
                check_lock(folder / "metrics.jsonl")


@pytest.mark.full
def test_a_node_that_looked_too_early_comes_to_see_the_folder(tmp_path, monkeypatch):
    folder, opened = tmp_path / "runs" / "run", set()
    scandir, read_text = os.scandir, Path.read_text

    def read_as_nfs_does(path, **options):
        if tmp_path not in opened:  # so it still believes that there is no `runs`
            raise FileNotFoundError(errno.ENOENT, "No such file")
        return read_text(path, **options)

    with writer_lock(folder), monkeypatch.context() as patch:
        writer = writer_of(folder)
        patch.setattr(lock, "PATIENCE_SECONDS", 0)
        patch.setattr(os, "scandir", lambda path: opened.add(path) or scandir(path))
        patch.setattr(Path, "read_text", read_as_nfs_does)
        assert writer_of(folder) == ""
        await_folder(folder, writer)
        assert writer_of(folder) == writer
        with pytest.raises(UserError, match="that all nodes share"):
            await_folder(folder, "the writer of a folder on another disk")
