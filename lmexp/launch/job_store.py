"""The key-value store through which one job's ranks find each other, and hear of its first failure."""

from __future__ import annotations

import os
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from lmexp.errors import RunError, UserError
from lmexp.launch.network import LOOPBACK_INTERFACE, Address
from lmexp.launch.rank_info import RankInfo

if TYPE_CHECKING:
    from torch.distributed import Store

    from lmexp.hardware import Hardware

Failure = UserError | RunError
STORE_LOST = "The connection to the first node was lost: see its output for the cause."


def connect(address: Address, prefix: str, timeout_minutes: float) -> Store:
    import torch.distributed as dist

    client = dist.TCPStore(*address, timeout=timedelta(minutes=timeout_minutes), wait_for_workers=False)
    return dist.PrefixStore(prefix, client)


@dataclass(frozen=True)
class JobStore:
    """For a job whose ranks have several launchers. Each process opens its own connection."""

    address: Address
    prefix: str
    timeout_minutes: float
    interface: str | None  # that reaches the other nodes

    def connect(self) -> Store:
        return connect(self.address, self.prefix, self.timeout_minutes)


def first_failure(store: Store, own: Failure) -> Failure:
    """Ranks fail in turn when one does, so only the first failure names the cause. That may be `own`."""
    ours = pickle.dumps((own, os.urandom(8)))
    with suppress(RuntimeError):  # the store has gone with its host
        if (first := store.compare_set("failure", b"", ours)) != ours:  # type: ignore[arg-type]
            return pickle.loads(first)[0]
    return own


def reported_failure(store: Store) -> Failure | None:
    try:
        return pickle.loads(store.get("failure"))[0] if store.check(["failure"]) else None
    except RuntimeError:
        return RunError(STORE_LOST)


def join(info: RankInfo, hardware: Hardware, meeting: JobStore | str) -> None:
    """Take our device, and meet the other ranks through a store, or a file of this name, unless we already have."""
    import torch.distributed as dist

    own = {"RANK": info.rank, "WORLD_SIZE": info.processes, "LOCAL_RANK": info.local_rank}
    os.environ.update({name: str(value) for name, value in own.items()}, LOCAL_WORLD_SIZE=str(info.local_processes))
    if info.one_node:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, LOOPBACK_INTERFACE)
    elif isinstance(meeting, JobStore) and meeting.interface:
        # gloo would advertise what the host's name resolves to. NCCL avoids loopback by itself.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", meeting.interface)
    hardware.activate(info.local_rank, info.local_processes)
    if dist.is_initialized():
        return
    timeout = timedelta(minutes=hardware.timeout_minutes)
    store = meeting.connect() if isinstance(meeting, JobStore) else dist.FileStore(meeting, info.processes)
    dist.init_process_group(
        hardware.process_group_backend, store=store, rank=info.rank, world_size=info.processes, timeout=timeout
    )
    dist.distributed_c10d.default_pg_timeout = timeout  # for later groups
    sys.excepthook = sys.__excepthook__  # torch's own prefixes every line with the rank
