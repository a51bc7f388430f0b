"""Find this process's place in a launch."""

import os
from dataclasses import dataclass
from functools import cache

from lmexp.hardware import Hardware
from lmexp.hardware.slurm import find_task


@dataclass(frozen=True)
class Place:
    rank: int = 0
    processes: int = 1
    local_rank: int = 0
    local_processes: int = 1
    job: int | None = None  # under a scheduler, which names no meeting point
    whole_node: bool = False  # every node has one such process, which may start a worker for each device

    @property
    def one_node(self) -> bool:
        return self.processes == self.local_processes

    def of_worker(self, index: int, workers: int) -> "Place":
        """If each process starts this many workers."""
        return Place(
            self.rank * workers + index,
            self.processes * workers,
            self.local_rank * workers + index,
            self.local_processes * workers,
        )


def find_place() -> Place | None:
    """None unless a launcher started this process as a rank."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:  # torchrun and DeepSpeed
        count = int(env["WORLD_SIZE"])
        per_node = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or count)
        return Place(int(env["RANK"]), count, int(env.get("LOCAL_RANK", 0)), per_node)
    if "SUBMITIT_LOCAL_GLOBALID" in env and (count := int(env.get("SUBMITIT_LOCAL_NTASKS", 1))) > 1:
        rank = int(env["SUBMITIT_LOCAL_GLOBALID"])
        return Place(rank, count, rank, count, int(env.get("SUBMITIT_LOCAL_JOB_ID", 0)))
    if task := find_task():
        job = int(env.get("SLURM_JOB_ID", 0))
        return Place(task.rank, task.tasks, task.local_rank, task.local_tasks, job, task.tasks == task.nodes)
    return None


@cache
def outside_place() -> Place | None:
    """The place that a launcher other than ours gave us, read before joining a group adds to the environment."""
    place = find_place()
    return place if place and place.processes > 1 else None


def launcher_place(hardware: Hardware) -> Place:
    """Among the processes that run the command."""
    return outside_place() or Place(hardware.node_rank, hardware.nodes, whole_node=True)
