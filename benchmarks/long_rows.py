"""Activation memory per rank on long packed rows, beside what `lmexp plan` expects.

python benchmarks/long_rows.py

It is a rank's resident size at the end of the forward pass, less that on short rows, so weights and libraries drop out.
A run's peak would not do: on short rows that comes with the gradients or the save.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import psutil
import torch
from tools import LMEXP

COMMON = ["hw=cpu", "precision=fp32", "optimizer=sgd", "eval=none", "run.sample_tokens=0", "train.steps=1"]
COMMON += ["train.batch_size=1", "data.isolate_documents=true", "model.width=1024", "model.heads=16"]
# With over 100M parameters and a stated limit, freed memory goes back to the system.
COMMON += ["model.kv_heads=4", "model.layers=9", "hw.memory_gb=64"]
LONG, SHORT = "data.seq_len=4096", "data.seq_len=16"
LAYOUTS = {
    "one process": ["parallel=single"],
    "cp, 2 ranks": ["parallel=cp"],
    "tp, 2 ranks": ["parallel=tp"],
    "the same with `sequence_parallel`": ["parallel=tp", "parallel.sequence_parallel=true"],
}


class ResidentSize:
    """An objective, since that is called when all activations are held."""

    def token_losses(self, logits: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return {"loss": loss, "resident": torch.full_like(loss, psutil.Process().memory_info().rss)}


def resident_bytes(*overrides: str) -> float:
    probe = ["--config-dir", str(Path(__file__).parent), "objective._target_=long_rows.ResidentSize"]
    with tempfile.TemporaryDirectory() as run:
        subprocess.run([*LMEXP, *COMMON, *probe, *overrides, f"run.dir={run}"], check=True, capture_output=True)
        return json.loads(Path(run, "result.json").read_text())["metrics"]["train/resident"]


def main() -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    print("| Layout | Activations per rank, GB | Share of one process | `plan`, GB |")
    print("|---" * 4 + "|")
    one_process = None
    for name, layout in LAYOUTS.items():
        measured = resident_bytes(LONG, *layout) - resident_bytes(SHORT, *layout)
        one_process = one_process or measured
        plan = json.loads(subprocess.check_output([*LMEXP, "plan", *COMMON, LONG, *layout, "--json"]))
        figures = (measured / 1e9, measured / one_process, plan["memory"]["activations"] / 1e9)
        print(f"| {name} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
