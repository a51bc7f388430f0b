"""Start this node's workers with torchrun's launcher or DeepSpeed's, and wait for them."""

import base64
import gc
import importlib
import json
import logging
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lmexp import signals
from lmexp.errors import RunError, UserError
from lmexp.hardware import Hardware
from lmexp.launch.place import LOOPBACK
from lmexp.launch.rank import MEMORY_ADVICE, Orders, Task, work

devices_asked_for: set[str] = set()
"""Their types. Once this process has asked an accelerator's driver anything, even a CPU run fails in its forks."""


class Exit(NamedTuple):
    """How the workers ended."""

    status: int = 0  # negative for a signal
    rank: int | None = None  # the first to fail, if the launcher says


def run_in_workers(task: Task | None, hardware: Hardware, processes: int, needs_group: bool) -> dict[str, Any]:
    """The task's outcome. Signals are passed on to the workers, and are the caller's to defer."""
    with tempfile.TemporaryDirectory(prefix="lmexp-") as scratch:
        orders = Orders(task, hardware, os.getpid(), needs_group, Path(scratch))
        sys.stdout.flush()  # or a forked worker would print it again
        launcher = _torchrun if hardware.launcher == "torchrun" else _deepspeed
        with _relaying_signals(orders):
            status, rank = launcher(orders, processes)
        if (orders.scratch / "outcome").exists():
            return pickle.loads((orders.scratch / "outcome").read_bytes())
        if (orders.scratch / "error").exists() and status >= 0:
            message = pickle.loads((orders.scratch / "error").read_bytes())
            raise UserError(message) if status == 2 else RunError(message)
    if signals.received or -status in signals.STOP_SIGNALS:  # before the workers had anything to save
        signals.exit_stopped()
    who = "A worker" if rank is None else f"Rank {rank}"
    if status == -signal.SIGKILL:
        raise RunError(f"{who} was killed by SIGKILL. If the system ran out of memory: {MEMORY_ADVICE}")
    raise RunError(f"{who} ended with {signal.Signals(-status).name if status < 0 else f'status {status}'}.")


@contextmanager
def _relaying_signals(orders: Orders) -> Iterator[None]:
    """Through a file, which also reaches a worker that has yet to start.

    From a thread, because Python's handlers do not run while torch waits for another node.
    """

    def relay() -> None:
        if signals.received or wakeups.recv(1):
            (orders.scratch / "stop").touch()
            if orders.hardware.nodes > 1 and not (orders.scratch / "joined").exists():
                shutil.rmtree(orders.scratch, ignore_errors=True)
                os._exit(signals.EXIT_STOPPED)

    wakeups, sender = socket.socketpair()
    with wakeups, sender:
        sender.setblocking(False)
        previous = signal.set_wakeup_fd(sender.fileno())
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            sender.shutdown(socket.SHUT_WR)
            thread.join()


def _torchrun(orders: Orders, processes: int) -> Exit:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    hardware = orders.hardware
    forks = hardware.can_fork and devices_asked_for <= {hardware.device_type}
    settings: dict[str, Any]
    if hardware.nodes == 1:  # meet through a file: no port to collide on, and nothing that listens
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        backend, endpoint, settings = "c10d", str(orders.scratch / "agent"), {"store_type": "file"}
    else:
        backend, endpoint = "static", f"{hardware.master_addr}:{hardware.master_port}"
        settings = {"rank": hardware.node_rank, "timeout": round(60 * hardware.timeout_minutes)}
    config = LaunchConfig(
        min_nodes=hardware.nodes,
        max_nodes=hardware.nodes,
        nproc_per_node=processes,
        logs_specs=DefaultLogsSpecs(str(orders.scratch / "logs")),
        run_id="lmexp",
        rdzv_backend=backend,
        rdzv_endpoint=endpoint,
        rdzv_configs=settings,
        local_addr=LOOPBACK if hardware.nodes == 1 else None,
        max_restarts=0,
        start_method="fork" if forks else "spawn",
        signals_to_handle="SIGQUIT",  # for those that it handles, it gives the workers only 30 s to save
    )
    for name in ("torch.distributed.elastic", "torch.distributed.launcher", "torch.multiprocessing"):
        for logger in [name, *(each for each in logging.root.manager.loggerDict if each.startswith(name))]:
            logging.getLogger(logger).disabled = True  # the rank's own error says it all
    if forks:  # once here, and not in every rank
        importlib.import_module("torch.distributed.checkpoint")
        importlib.import_module("lmexp.run.training")
        gc.freeze()  # a worker's collector would copy every page that it visits
    try:
        elastic_launch(config, work)(orders)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if isinstance(failure.message, dict) and not (orders.scratch / "error").exists():  # before it had joined
            raise RunError(failure.message["extraInfo"]["py_callstack"]) from None
        return Exit(failure.exitcode, rank)
    return Exit()


def _deepspeed(orders: Orders, processes: int) -> Exit:
    hardware = orders.hardware
    (orders.scratch / "orders").write_bytes(pickle.dumps(orders))
    nodes = {f"node{index}": list(range(processes)) for index in range(hardware.nodes)}
    options = {
        "world_info": base64.urlsafe_b64encode(json.dumps(nodes).encode()).decode(),
        "node_rank": hardware.node_rank,
        "master_addr": hardware.master_addr or LOOPBACK,
        "master_port": hardware.master_port,
        "log_level": "error",
    }
    command = [sys.executable, "-m", "deepspeed.launcher.launch", *(f"--{k}={v}" for k, v in options.items())]
    command += ["--no_local_rank", "--module", "lmexp.launch.rank", str(orders.scratch)]
    # In a session of its own, or Ctrl-C would reach it and cut the workers' save short.
    status = subprocess.run(command, start_new_session=True).returncode
    return Exit(status - 256 if status > 128 else status)
