"""What `speed.py` runs: each workload, as lmexp's overrides, and who trains it."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tools import DATA, path_override

from lmexp.hardware.threads import default_threads

PEERS = Path(__file__).parent / "peers"


@dataclass(frozen=True)
class Lmexp:
    name: str
    overrides: str = ""


@dataclass(frozen=True)
class Peer:
    name: str
    script: str
    flags: str = ""
    ranks: int = 1
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def command(self) -> list[str]:
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={self.ranks}", "--local-addr=127.0.0.1"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        return [sys.executable, *(torchrun if self.ranks > 1 else []), str(PEERS / self.script), *self.flags.split()]

    @property
    def share(self) -> dict[str, str]:
        """What lmexp takes of the machine. Left alone, the Trainer takes every GPU, and torchrun one core a rank."""
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(self.ranks)))).split(",")
        threads = default_threads(self.ranks)
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[: self.ranks]), "OMP_NUM_THREADS": str(threads)}


@dataclass(frozen=True)
class Contest:
    workload: list[str]
    ours: list[Lmexp]
    rivals: list[Lmexp | Peer]
    sized: bool = False  # also report the share of the matmul peak, and the framework's share of a step


# The peers' optimizer settings, in peers/common.py, are these.
RECIPE = "optimizer=adamw optimizer.lr=1e-3 schedule=constant schedule.warmup_steps=0 eval=none data.val_fraction=0"
SMALL_LLAMA = "model.width=256 model.layers=4 model.heads=4 model.mlp_width=704 model.vocab_size=32000"
LLAMA_1B = "model.width=2048 model.layers=22 model.heads=32 model.kv_heads=4 model.mlp_width=5632"
TEXT = ["data=text", path_override("data.path", DATA / "text" / "wikitext2_raw_test.txt")]
CHAT = ["data=chat", path_override("data.path", DATA / "chat" / "gsm8k_chat_train.jsonl")]
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

BEST_TRAINER = Peer("Trainer at its best", "hf_trainer.py", "--bf16 --compile")
PLAIN_LOOP = Peer("plain loop, pure bf16, compiled", "plain_loop.py", "--compile")
COMPILED = Lmexp("lmexp, compiled", "train.compile=true")


def workload(data: list[str], model: str, rows: int, length: int) -> list[str]:
    return [*data, *RECIPE.split(), *model.split(), f"train.batch_size={rows}", f"data.seq_len={length}"]


ON_A_CPU = {
    "pretraining": Contest(
        workload(TEXT, SMALL_LLAMA, rows=8, length=256),
        [Lmexp("lmexp")],
        [
            BEST_TRAINER,
            PLAIN_LOOP,
            Peer("that loop with lmexp's allocator settings", "plain_loop.py", "--compile", environment=KEEP_MEMORY),
            Peer("Trainer's defaults", "hf_trainer.py"),
            COMPILED,
            Lmexp("lmexp in pure bf16", "precision=bf16"),
        ],
        sized=True,
    ),
    "chat": Contest(
        workload(CHAT, SMALL_LLAMA, rows=2, length=1024),
        [Lmexp("lmexp")],
        [
            Peer("transformers, flattened, pure bf16, compiled", "plain_loop.py", "--rows=flattened --compile"),
            Peer("transformers, on lmexp's packed rows", "plain_loop.py", "--rows=packed --compile"),
            Peer("TRL's SFTTrainer at its best", "hf_trainer.py", "--trl --bf16 --compile"),
        ],
    ),
    "two_ranks": Contest(
        workload(TEXT, SMALL_LLAMA, rows=8, length=256),
        [Lmexp("ddp", "parallel=ddp hw.devices=2"), Lmexp("fsdp", "parallel=fsdp hw.devices=2")],
        [Peer("Trainer's ddp at its best", "hf_trainer.py", "--bf16 --compile", ranks=2)],
    ),
}

ON_A_GPU = {
    "gpt2": Contest(
        workload(TEXT, "model=gpt2_124m model.vocab_size=50257 parallel=single", rows=32, length=1024),
        [COMPILED],
        [BEST_TRAINER, PLAIN_LOOP],
        sized=True,
    ),
    "llama_1b": Contest(
        workload(TEXT, f"{LLAMA_1B} model.vocab_size=32000 parallel=single", rows=8, length=2048),
        [COMPILED],
        [BEST_TRAINER, PLAIN_LOOP, Lmexp("lmexp, compiled, int8_mixed", "train.compile=true quantize=int8_mixed")],
        sized=True,
    ),
}
