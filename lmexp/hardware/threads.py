"""A process's share of the host's cores."""

import os


def default_threads(local_processes: int) -> int:
    import psutil

    if asked := os.environ.get("OMP_NUM_THREADS"):
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, psutil.cpu_count(logical=False) or allowed) // local_processes)
