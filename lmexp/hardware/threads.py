"""A process's share of the host's cores."""

import os
import sys

import psutil

from lmexp.hardware.slurm import find_task


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def default_threads(local_processes: int) -> int:
    env = os.environ
    if asked := env.get("OMP_NUM_THREADS"):
        return int(asked)
    allowed = core_count()
    of_node, of_task, task_processes = allowed, allowed, local_processes
    if task := find_task():  # Slurm may have bound it to its own share already, or may only expect it to keep to that
        per_task = int(env.get("SLURM_CPUS_PER_TASK", 0))
        of_node, of_task = per_task * task.local_tasks or allowed, min(allowed, per_task or allowed)
        task_processes = max(1, local_processes // task.local_tasks)
    of_node = min(int(env.get("SLURM_CPUS_ON_NODE", of_node)), psutil.cpu_count(logical=False) or of_node)
    return max(1, min(of_node // local_processes, of_task // task_processes))
