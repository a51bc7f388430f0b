"""Contests of whole commands, which take turns in fresh processes."""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from contests import PEERS
from tools import DATA, LMEXP, path_override, print_table, ratio, records

BARE_STEP = """
import torch
layer = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(layer.parameters())
layer(torch.ones(8)).sum().backward()
optimizer.step()
print("step", flush=True)
"""


def seconds_of(command: list[str], status: int = 0, until: str | None = None) -> float:
    """From its start to its exit, or to its first line that begins with `until`."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        lines = [(time.perf_counter(), line) for line in process.stdout or ()]
    if process.returncode != status:
        sys.exit(f"This failed: {' '.join(command)}\n{''.join(line for _, line in lines)}")
    end = next(when for when, line in lines if line.lstrip().startswith(until)) if until else time.perf_counter()
    return end - start


def shakespeare(folder: Path, options: argparse.Namespace) -> None:
    """A seed for each round. lmexp runs before the peer and after it."""
    text, out = DATA / "text" / "tinyshakespeare.txt", folder / "out"
    recipe = [*LMEXP, "experiment=shakespeare", path_override("data.path", text), path_override("run.dir", out)]

    def run(command: list[str]) -> tuple[float, float]:
        shutil.rmtree(out, ignore_errors=True)
        return seconds_of(command), records(out)[-1]["val/loss"]

    run([*recipe, "hw=cpu", "train.steps=1"])  # warms the token cache
    rows, own_seconds, their_seconds = [], [], []
    for seed in range(options.rounds or 3):
        ours = [*recipe, "hw=cpu", f"seed={seed}"]
        peer = [sys.executable, str(PEERS / "nanogpt_recipe.py"), str(text), str(out), f"--seed={seed}"]
        (before, loss), (theirs, their_loss), (after, _) = map(run, (ours, peer, ours))
        own_seconds.append((before + after) / 2)
        their_seconds.append(theirs)
        rows.append([str(seed), f"{before:.1f}, {after:.1f}", f"{loss:.3f}", f"{theirs:.0f}", f"{their_loss:.3f}"])
    print_table(["Seed", "lmexp, s", "Its loss", "nanoGPT's recipe, s", "Its loss"], rows)
    print(f"Ratio: {ratio(their_seconds, own_seconds)}\n")


def starting(folder: Path, options: argparse.Namespace) -> None:
    """The first round, which warms the caches, is not counted."""
    seconds: dict[str, list[float]] = {}
    for index in range(1 + (options.rounds or 5)):
        one_step = [*LMEXP, "train.stop_at=1", path_override("run.dir", folder / str(index))]
        round_ = {
            "a script that imports torch and takes a step": seconds_of([sys.executable, "-c", BARE_STEP], until="step"),
            "`lmexp`, until step one is saved": seconds_of(one_step, until="Stopped"),
            "`lmexp --help`": seconds_of([*LMEXP, "--help"]),
            "`lmexp train.stpes=1`": seconds_of([*LMEXP, "train.stpes=1"], status=2),
            "`lmexp model.widht=64`": seconds_of([*LMEXP, "model.widht=64"], status=2),
            "`lmexp plan`": seconds_of([*LMEXP, "plan"]),
        }
        for name, each in round_.items() if index else ():
            seconds.setdefault(name, []).append(each)
    bare = next(iter(seconds.values()))
    rows = [[name, f"{statistics.median(each):.2f}", ratio(each, bare)] for name, each in seconds.items()]
    print_table(["Command", "Seconds", "In those of the script"], rows)
