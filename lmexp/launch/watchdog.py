"""A rank must not outlive its launcher, nor wait for ever on a rank that has died."""

import os
import signal
import socket
import threading
import time
from pathlib import Path

import psutil

from lmexp import signals

POLL_SECONDS = 0.1
GRACE_SECONDS = 5  # for the launcher to see which rank died first


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Watchdog:
    """A thread, because a rank that is stuck in a collective runs no signal handler."""

    def __init__(self, launcher_pid: int, stop_file: Path | None = None) -> None:
        self.stop_file = stop_file  # appears when our own launcher gets a signal
        self.launcher = psutil.Process(launcher_pid)
        self.siblings: list[psutil.Process] = []
        threading.Thread(target=self._watch, daemon=True).start()

    def watch_siblings(self) -> None:
        """A collective. Siblings are the ranks that share our parent."""
        import torch.distributed as dist

        family = (socket.gethostname(), os.getppid())
        ranks = [(family, os.getpid())] * dist.get_world_size()
        dist.all_gather_object(ranks, ranks[0])
        pids = [pid for other, pid in ranks if other == family and pid != os.getpid()]
        self.siblings = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]

    def sibling_has_ended(self) -> bool:
        return any(map(_has_ended, self.siblings))

    def _watch(self) -> None:
        alone_seconds = 0.0
        while not _has_ended(self.launcher) and alone_seconds < GRACE_SECONDS:
            if self.stop_file and self.stop_file.exists():
                signals.note(signal.SIGTERM)
            time.sleep(POLL_SECONDS)
            alone_seconds = alone_seconds + POLL_SECONDS if self.sibling_has_ended() else 0
        os._exit(1)
