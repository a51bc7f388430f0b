"""What the benchmarks share: running a command, reading its metrics, and printing tables."""

import json
import math
import os
import statistics
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil
from scipy import stats

LMEXP = [sys.executable, "-m", "lmexp"]
DATA = Path(os.environ.get("LMEXP_TEST_DATA", "../shared/data")).resolve()


class Usage(NamedTuple):
    own_peak_bytes: int
    children_peak_bytes: list[int]


def peak_resident_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def watch(command: Sequence[str], output: IO) -> Usage:
    """Run a command. Memory is the kernel's high-water mark of each process's resident size."""
    parent = psutil.Popen(command, stdout=output, stderr=output)
    peaks: dict[int, int] = {}
    while parent.poll() is None:
        with suppress(OSError, IndexError, psutil.Error):  # a process may end at any point
            for process in [parent, *parent.children(recursive=True)]:
                # Not a C++ compiler, nor a fork that is about to run git and still shows its parent's pages.
                if process.exe() == parent.exe() and time.time() - process.create_time() > 1:
                    peaks[process.pid] = peak_resident_bytes(process)
        with suppress(psutil.TimeoutExpired):
            parent.wait(0.1)
    if parent.returncode:
        sys.exit(f"This failed, with its output in {output.name}: {' '.join(command)}")
    return Usage(peaks.pop(parent.pid, 0), list(peaks.values()))


def path_override(key: str, path: Path) -> str:
    return f"{key}={json.dumps(str(path.resolve()), ensure_ascii=False)}"


def records(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def median_ratio(values: Sequence[float], baselines: Sequence[float]) -> float:
    return statistics.median(value / baseline for value, baseline in zip(values, baselines, strict=True))


def ratio(values: Sequence[float], baselines: Sequence[float]) -> str:
    """The geometric mean over the pairs, with its 95% interval from Student's t."""
    logs = [math.log(value / baseline) for value, baseline in zip(values, baselines, strict=True)]
    mean, margin = statistics.mean(logs), stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return f"{math.exp(mean):.2f} ({math.exp(mean - margin):.2f} to {math.exp(mean + margin):.2f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
