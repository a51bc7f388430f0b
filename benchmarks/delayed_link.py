"""Two test hosts on this machine, as network namespaces joined by a link with a delay. Needs root."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

INTERFACES = ("slow0", "slow1")
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # known only inside the namespaces, which have no route out

ECHO = """
import socket, sys
peer, _ = socket.create_server((sys.argv[1], 7)).accept()
while data := peer.recv(1 << 16):
    peer.sendall(b"!" * data.count(b"?"))
"""
PROBE = """
import socket, sys, time
time.sleep(2)
peer = socket.create_connection((sys.argv[1], 7), timeout=60)
def seconds(size):
    start = time.perf_counter()
    peer.sendall(bytes(size) + b"?")
    peer.recv(1)
    return time.perf_counter() - start
print(min(seconds(0) for _ in range(5)), 2**23 / seconds(2**23))
"""


class Host(NamedTuple):
    namespace: str
    interface: str
    address: str

    def command(self, *arguments: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *arguments]


@contextmanager
def two_hosts(delay_ms: float) -> Iterator[list[Host]]:
    """The delay is in each direction. wirefilter works in user space, so the kernel needs no netem."""
    if os.geteuid() or not all(map(shutil.which, ("ip", "vde_switch", "wirefilter"))):
        sys.exit("Run this as root, after: apt-get install iproute2 vde-switch vde-wirefilter")
    hosts = [Host(f"lmexp-{os.getpid()}-{n}", INTERFACES[n], ADDRESSES[n]) for n in range(2)]
    near, far = hosts
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a kill cleans up too
    with ExitStack() as cleanup:
        switch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "switch")
        for host in hosts:
            _ip("netns", "add", host.namespace)
            cleanup.callback(_remove, host)
            _ip("-n", host.namespace, "tuntap", "add", host.interface, "mode", "tap")
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", host.interface)
            for interface in ("lo", host.interface):
                _ip("-n", host.namespace, "link", "set", interface, "up")
        hub = near.command("vde_switch", "--hub", "--tap", near.interface, "--sock", str(switch))
        cleanup.enter_context(running(hub))
        time.sleep(1)  # for its socket
        wire = far.command("wirefilter", "-v", f"{switch}:tap://{far.interface}", "-d", str(delay_ms))
        cleanup.enter_context(running(wire))
        yield hosts


def measure(hosts: list[Host]) -> tuple[float, float]:
    """The seconds of a round trip, and the bytes per second of one TCP stream."""
    near, far = hosts
    with running(far.command(sys.executable, "-c", ECHO, far.address)):
        round_trip, rate = subprocess.check_output(near.command(sys.executable, "-c", PROBE, far.address)).split()
    return float(round_trip), float(rate)


@contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen]:
    """Its input is kept open, since the vde programs end when it closes."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def _remove(host: Host) -> None:
    """With whatever still runs on it."""
    for pid in subprocess.check_output(["ip", "netns", "pids", host.namespace]).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    _ip("netns", "delete", host.namespace)


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)
