"""Peak memory per rank, through start-up, training, a save and a resume, beside what `lmexp plan` expects.

python benchmarks/memory.py
"""

import json
import os
import subprocess
import sys
import tempfile

from tools import LMEXP, watch

COMMON = ["optimizer=adamw", "hw=cpu", "train.batch_size=4", "train.micro_batch_size=1", "data.seq_len=32"]
COMMON += ["eval.loss.limit_alike=false"]
COMMON += ["train.steps=3", "eval.loss.limit=4", "checkpoint.keep=1", "run.sample_tokens=0", "model.layers=16"]
LARGE = ["model.width=1024", "model.heads=16"]  # 206M parameters
IDLE = ["model.width=16", "model.heads=2"]  # the same processes and libraries, with next to nothing to hold
LAYOUTS = {
    "one process": ["parallel=single"],
    "fsdp, 4 ranks": ["parallel=fsdp", "hw.devices=4"],
    "pipeline, 4 stages": ["parallel=pipeline", "parallel.stages=4"],
}


def peak_bytes(*arguments: str) -> int:
    """The highest resident size of any process that trains."""
    usage = watch([*LMEXP, *arguments], sys.stderr)
    return max([peak for peak in usage.children_peak_bytes if peak > 100e6] or [usage.own_peak_bytes])


def peak_through_a_resume(overrides: list[str]) -> int:
    with tempfile.TemporaryDirectory() as run:
        return max(peak_bytes(*overrides, f"run.dir={run}", "train.stop_at=2"), peak_bytes("resume", run))


def main() -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    print("| Layout | Peak above idle, GB | Share of one process | `plan`, GB | `plan` / measured |")
    print("|---" * 5 + "|")
    one_process = None
    for name, layout in LAYOUTS.items():
        idle, large = (peak_through_a_resume([*COMMON, *size, *layout]) for size in (IDLE, LARGE))
        measured = large - idle
        one_process = one_process or measured
        plan = json.loads(subprocess.check_output([*LMEXP, "plan", *COMMON, *LARGE, *layout, "--json"]))
        planned = plan["bytes_per_device"]
        figures = (measured / 1e9, measured / one_process, planned / 1e9, planned / measured)
        print(f"| {name} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
