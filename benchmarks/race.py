"""Time entrants against each other, on a host whose speed drifts.

Each stays warm in a process of its own. They do the same work in short turns, so that the drift hits all alike.
"""

import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from signal import SIGCONT, SIGSTOP
from typing import Any

import psutil
from peers.turns import WARM_UP_TURNS
from tools import DATA, peak_resident_bytes


class Entrant:
    """A process that calls `peers.turns.report`."""

    def __init__(self, process: psutil.Popen, line: Connection, log: Path) -> None:
        self.process, self.line, self.log = process, line, log
        self.records: list[dict[str, Any]] = [line.recv()]
        self.seconds: list[float] = []

    def take_turn(self) -> None:
        self.signal(SIGCONT)
        start = time.perf_counter()
        self.line.send("go")
        try:
            self.records.append(self.line.recv())
        except EOFError:
            sys.exit(f"An entrant ended early. Its output is in {self.log}.")
        self.seconds.append(time.perf_counter() - start)
        self.signal(SIGSTOP)  # or its threads would work ahead, in another's turn

    def signal(self, number: int) -> None:
        for each in _family(self.process):
            with suppress(psutil.NoSuchProcess):
                each.send_signal(number)

    def peak_bytes(self) -> int:
        """The sum of the highest resident sizes of its Python processes."""
        return sum(peak_resident_bytes(each) for each in _family(self.process) if each.exe() == self.process.exe())


@contextmanager
def entered(command: Sequence[str], environment: Mapping[str, str], log: Path) -> Iterator[Entrant]:
    address = str(log.with_suffix(".socket"))
    own = {"BENCH_REFEREE": address, "PYTHONPATH": str(Path(__file__).with_name("peers")), "LMEXP_TEST_DATA": str(DATA)}
    with socket.socket(socket.AF_UNIX) as referee, log.open("w") as output:
        referee.bind(address)
        referee.listen()
        referee.settimeout(1)
        process = psutil.Popen(command, stdout=output, stderr=output, env=os.environ | own | dict(environment))
        try:
            while True:
                with suppress(TimeoutError):
                    line = Connection(referee.accept()[0].detach())
                    break
                if process.poll() is not None:
                    sys.exit(f"This failed, with its output in {log}: {' '.join(command)}")
            entrant = Entrant(process, line, log)
            for _ in range(WARM_UP_TURNS - 1):
                entrant.take_turn()
            entrant.seconds.clear()
            yield entrant
        finally:
            for each in _family(process):
                each.kill()
            process.wait()
            Path(address).unlink()


@contextmanager
def race(
    commands: Mapping[str, tuple[Sequence[str], Mapping[str, str]]], rounds: int, folder: Path
) -> Iterator[dict[str, Entrant]]:
    """From each entrant's command and environment. Every other round runs backwards, so that no place is better."""
    with ExitStack() as stack:
        entrants = {}
        for index, (name, (command, environment)) in enumerate(commands.items()):
            print(f"Warming up: {name}", file=sys.stderr)
            entrants[name] = stack.enter_context(entered(command, environment, folder / f"{index}.log"))
        for round_ in range(rounds):
            for entrant in list(entrants.values())[:: -1 if round_ % 2 else 1]:
                entrant.take_turn()
        yield entrants


def _family(process: psutil.Popen) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)] if process.poll() is None else []
