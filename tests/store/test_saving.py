"""What a save costs each rank, and what it may not do beside training."""

import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from lmexp.shards import local
from lmexp.training.checkpointing import snapshot
from tests.harness import on_ranks

WATCHED = """
import os, sys, threading
from pathlib import Path

def note(event, arguments):
    if event == "import" and threading.current_thread().name.startswith("checkpoint"):
        line = f"import {arguments[0]}"
    elif event == "open" and str(arguments[0]).endswith(".distcp") and sys._getframe(2).f_code.co_name == "_checksum":
        line = f"checksum {arguments[0]}"
    else:
        return
    with Path("events").open("a") as file:
        print(line, file=file)

sys.addaudithook(note)
from lmexp.hardware import Cpu
Cpu.can_fork = False
if __name__ == "__main__":
    from lmexp.commands import main
    main()
"""


def events_of(folder, *arguments):
    """Of the command in a fresh interpreter, and of workers that are spawned as a GPU's are."""
    (folder / "watched.py").write_text(WATCHED)
    (folder / "events").write_text("")
    subprocess.run([sys.executable, "watched.py", *arguments], cwd=folder, env=os.environ, check=True)
    return (folder / "events").read_text().splitlines()


@pytest.mark.full
def test_the_saving_thread_imports_nothing(tmp_path, small):
    events = events_of(tmp_path, *small, "train.steps=3", "checkpoint.every=1")
    assert [each for each in events if each.startswith("import torch")] == []
    assert sum(each.startswith("checksum") for each in events) == 3


@pytest.mark.full
def test_a_parent_checkpoint_is_verified_once_for_all_ranks(lmexp, small):
    lmexp(*small, "train.steps=2", "train.stop_at=1", "run.dir=parent")
    events = events_of(lmexp.folder, "fork", "parent", "parallel=ddp")
    assert sum("/parent/" in each or " parent/" in each for each in events) == 1


def copied_bytes():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2, 2))
    state = {f"copied{index}": torch.ones(8) for index in range(4)}
    state |= {f"hybrid{index}": distribute_tensor(torch.ones(8), mesh, [Replicate(), Shard(0)]) for index in range(2)}
    state[f"own{dist.get_rank()}"] = torch.ones(8)
    return {name: local(value).nbytes for name, value in snapshot(state, None).items()}


def test_each_part_is_copied_by_one_of_its_holders_and_the_load_is_even():
    by_rank = on_ranks(4, copied_bytes)
    assert set(sum(map(Counter, by_rank), Counter()).values()) == {32}
    assert len(set().union(*by_rank)) == 10
    assert max(sum(each.values()) for each in by_rank) <= 10 * 32 / 4 + 16
