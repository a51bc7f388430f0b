"""Find this process's rank in a launch."""

import os
from dataclasses import dataclass
from functools import cache

from lmexp.hardware import Hardware
from lmexp.hardware.slurm import find_task


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    processes: int = 1
    local_rank: int = 0
    local_processes: int = 1
    job: int | None = None  # under a scheduler, which names no meeting point
    whole_node: bool = False  # every node has one such process, which may start a worker for each device

    @property
    def one_node(self) -> bool:
        return self.processes == self.local_processes

    def of_worker(self, index: int, workers: int) -> "RankInfo":
        """If each process starts this many workers."""
        return RankInfo(
            self.rank * workers + index,
            self.processes * workers,
            self.local_rank * workers + index,
            self.local_processes * workers,
        )


def find_rank() -> RankInfo | None:
    """None unless a launcher started this process as a rank."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:  # torchrun and DeepSpeed
        count = int(env["WORLD_SIZE"])
        per_node = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or count)
        return RankInfo(int(env["RANK"]), count, int(env.get("LOCAL_RANK", 0)), per_node)
    if "SUBMITIT_LOCAL_GLOBALID" in env and (count := int(env.get("SUBMITIT_LOCAL_NTASKS", 1))) > 1:
        rank = int(env["SUBMITIT_LOCAL_GLOBALID"])
        return RankInfo(rank, count, rank, count, int(env.get("SUBMITIT_LOCAL_JOB_ID", 0)))
    if task := find_task():
        job = int(env.get("SLURM_JOB_ID", 0))
        return RankInfo(task.rank, task.tasks, task.local_rank, task.local_tasks, job, task.tasks == task.nodes)
    return None


@cache
def external_rank() -> RankInfo | None:
    """The rank that a launcher other than ours gave us, read before joining a group adds to the environment."""
    info = find_rank()
    return info if info and info.processes > 1 else None


def launcher_rank(hardware: Hardware) -> RankInfo:
    """Among the processes that run the command."""
    return external_rank() or RankInfo(hardware.node_rank, hardware.nodes, whole_node=True)
