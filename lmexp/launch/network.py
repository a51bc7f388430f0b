"""Where the ranks meet, and over which interface."""

import ipaddress
import os
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

from lmexp.errors import UserError
from lmexp.hardware import Hardware
from lmexp.launch.rank_info import RankInfo, external_rank

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

Address = tuple[str, int]


def meeting_point(info: RankInfo, hardware: Hardware) -> Address:
    env = os.environ
    if not external_rank():
        if not hardware.master_addr:
            raise UserError(f"hw.nodes={hardware.nodes} needs hw.master_addr, the address of node 0.")
        return hardware.master_addr, hardware.master_port
    if info.job is None:
        if not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
            raise UserError("The launcher set RANK and WORLD_SIZE, but not MASTER_ADDR and MASTER_PORT: set them too.")
        return env["MASTER_ADDR"], int(env["MASTER_PORT"])
    # Jobs on one node differ in their number or step, and so in their port, which stays below the ephemeral ones.
    own_port = 20000 + (info.job * 17 + int(env.get("SLURM_STEP_ID", 0))) % 9001
    port = int(env.get("MASTER_PORT") or (hardware.master_port if hardware.master_addr else own_port))
    if address := hardware.master_addr or env.get("MASTER_ADDR"):
        return address, port
    if info.one_node:
        return LOOPBACK, port
    try:
        nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
        return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0], port
    except (KeyError, OSError, subprocess.CalledProcessError):
        raise UserError("Slurm does not say which node is the first: set hw.master_addr to its address.") from None


def is_listening(address: Address) -> bool:
    try:
        socket.create_connection(address, timeout=5).close()
    except OSError:
        return False
    return True


def source_address(host: str) -> str | None:
    """Our own address on the route to `host`. Connecting a UDP socket sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            return probe.getsockname()[0]
    return None


def interface_to(master: str, sources: list[str | None]) -> str | None:
    """The interface that reaches the master, given every rank's `source_address` to it.

    The master's own name may resolve to loopback there, so it takes the route back to another node.
    """
    remote = [each for each in sources if each and not ipaddress.ip_address(each).is_loopback]
    if not remote:
        return LOOPBACK_INTERFACE if all(sources) else None
    own = source_address(master)
    own = own if own in remote else source_address(remote[0])
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == own for each in addresses)), None)
