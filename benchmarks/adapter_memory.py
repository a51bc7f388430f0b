"""Peak memory of tuning SmolLM2-135M-Instruct whole and through LoRA, beside what `lmexp plan` expects.

python benchmarks/adapter_memory.py [overrides]
"""

import json
import os
import subprocess
import sys
import tempfile

from memory import peak_through_a_resume
from tools import LMEXP

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = ["optimizer=adamw", "hw=cpu", "train.batch_size=2", "train.micro_batch_size=1", "data.seq_len=64"]
COMMON += ["eval.loss.limit_alike=false"]
COMMON += ["train.steps=3", "eval.loss.limit=2", "checkpoint.keep=1", "run.sample_tokens=0", *sys.argv[1:]]
MODEL = ["model=hf", f"model.name={NAME}"]
TINY = ["model.width=16", "model.heads=2", "tokenizer=hf", f"tokenizer.name={NAME}"]
METHODS = {
    "every weight": [],
    "LoRA": ["adapter=lora"],
    "LoRA, int8 base": ["adapter=lora", "adapter.base=int8"],
    "LoRA, NF4 base": ["adapter=lora", "adapter.base=nf4"],
}


def idle_bytes() -> int:
    """With the same libraries, tokenizer and data, and next to nothing to hold."""
    with tempfile.TemporaryDirectory() as folder:
        for command in ([*COMMON, *TINY, f"run.dir={folder}/run"], ["export", f"{folder}/run", f"{folder}/tiny"]):
            subprocess.run([*LMEXP, *command], check=True, capture_output=True)
        return peak_through_a_resume([*COMMON, "model=hf", f"model.name={folder}/tiny"])


def main() -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    idle, whole = idle_bytes(), None
    print("| Training | Peak above idle, GB | Share | `plan`, GB | `plan` / measured |\n" + "|---" * 5 + "|")
    for name, method in METHODS.items():
        measured = peak_through_a_resume([*COMMON, *MODEL, *method]) - idle
        whole = whole or measured
        plan = json.loads(subprocess.check_output([*LMEXP, "plan", *COMMON, *MODEL, *method, "--json"]))
        figures = (
            measured / 1e9,
            measured / whole,
            plan["bytes_per_device"] / 1e9,
            plan["bytes_per_device"] / measured,
        )
        print(f"| {name} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
