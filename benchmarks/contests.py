"""What `speed.py` runs: each workload, as lmexp's overrides, and who does it."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from contest_inputs import first_pairs, questions, train_tokenizer
from tools import DATA, path_override

from lmexp.hardware.host import default_threads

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
    workload: list[str]  # empty where lmexp is not the command, but a script like its rivals
    ours: list[Lmexp | Peer]
    rivals: list[Lmexp | Peer]
    rounds: int = 30
    prepare: Callable[[Path], list[str]] | None = train_tokenizer  # writes files there, and gives their overrides
    sized: bool = False  # also report the share of the matmul peak


# The peers' other optimizer settings, in peers/common.py, are AdamW's defaults here.
RECIPE = "optimizer=adamw optimizer.lr=1e-3 optimizer.weight_decay=0.1 schedule=constant schedule.warmup_steps=0"
RECIPE += " eval=none data.val_fraction=0"
SMALL_LLAMA = "model.width=256 model.layers=4 model.heads=4 model.mlp_width=704 model.vocab_size=32000"
WIDE_LLAMA = "model.width=1024 model.layers=4 model.heads=16 model.mlp_width=2816 model.vocab_size=32000"
LLAMA_1B = "model.width=2048 model.layers=22 model.heads=32 model.kv_heads=4 model.mlp_width=5632"
MIXTURE = (
    "tokenizer=bytes model.width=256 model.layers=4 model.heads=4 model.mlp_width=256 model.qk_norm=true "
    "model/mlp=moe model.mlp.experts=16 model.mlp.top_k=4 model.mlp.balance=none"
)
LORA = "model=smollm2_135m_instruct adapter=lora optimizer.lr=2e-4"
GRPO = f"{LORA} optimizer.lr=1e-5 objective=grpo objective.max_new_tokens=64 train.micro_batch_size=8"
GRPO += " objective.reward._target_=lmexp.objectives.Pattern objective.reward.regex=total"
TEXT = ["data=text", path_override("data.path", DATA / "text" / "wikitext2_raw_test.txt")]
CHAT = ["data=chat", path_override("data.path", DATA / "chat" / "gsm8k_chat_train.jsonl")]
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

OURS: list[Lmexp | Peer] = [Lmexp("lmexp")]
BEST_TRAINER = Peer("Trainer at its best", "hf_trainer.py", "--compile=model")
PLAIN_LOOP = Peer("plain loop, compiled", "plain_loop.py", "--compile=model")
COMPILED = Lmexp("lmexp, compiled", "train.compile=true")


def with_and_without_our_allocator(peer: Peer) -> list[Lmexp | Peer]:
    return [peer, replace(peer, name=f"{peer.name}, with lmexp's allocator settings", environment=KEEP_MEMORY)]


def tuned(name: str, script: str, flags: str) -> Peer:
    return Peer(name, script, flags, environment=KEEP_MEMORY)


def workload(data: list[str], model: str, rows: int, length: int | str) -> list[str]:
    return [*data, *RECIPE.split(), *model.split(), f"train.batch_size={rows}", f"data.seq_len={length}"]


ON_A_CPU = {
    "pretraining": Contest(
        workload(TEXT, SMALL_LLAMA, rows=8, length=256),
        OURS,
        [*with_and_without_our_allocator(PLAIN_LOOP), BEST_TRAINER],
        sized=True,
    ),
    "wide": Contest(
        workload(TEXT, f"{WIDE_LLAMA} optimizer.lr=1e-4", rows=2, length=1024),
        OURS,
        with_and_without_our_allocator(PLAIN_LOOP),
        rounds=8,
        sized=True,
    ),
    "chat": Contest(
        workload(CHAT, SMALL_LLAMA, rows=2, length=1024),
        OURS,
        [tuned("plain loop on the same packed rows", "plain_loop.py", "--rows=packed --compile=model")],
    ),
    "experts": Contest(
        workload(TEXT, MIXTURE, rows=8, length=256),
        OURS,
        [
            tuned("transformers' grouped_mm, compiled", "plain_loop.py", "--experts=grouped_mm --compile=model"),
            tuned("transformers' grouped_mm", "plain_loop.py", "--experts=grouped_mm"),
            tuned("transformers' loop over experts", "plain_loop.py", "--experts=eager"),
        ],
        prepare=None,
    ),
    "lora": Contest(
        workload(CHAT, LORA, rows=2, length=512),
        OURS,
        [tuned("peft, packed, compiled", "plain_loop.py", "--rows=packed --compile=blocks")],
        rounds=12,
        prepare=None,
    ),
    "dpo": Contest(
        workload(["data=preference"], f"{LORA} objective=dpo optimizer.lr=5e-5", rows=2, length=512),
        OURS,
        [
            tuned("plain loop, flattened, compiled", "preferences.py", "--compile=blocks"),
            tuned("TRL's DPOTrainer", "preferences.py", "--trl"),
        ],
        rounds=8,
        prepare=first_pairs,
    ),
    "grpo": Contest(
        workload(["data=prompts", "data.chat=true"], GRPO, rows=2, length="auto"),
        OURS,
        [tuned("TRL's GRPOTrainer", "rollouts.py", "")],
        rounds=6,
        prepare=questions,
    ),
    "replies": Contest(
        [],
        [Peer("lmexp", "replies.py", "--lmexp")],
        [tuned("transformers' generate", "replies.py", "")],
        rounds=6,
        prepare=None,
    ),
    "stream": Contest(
        [],
        [Peer("lmexp", "token_stream.py", "--lmexp")],
        [Peer("the bare tokenizer", "token_stream.py")],
        prepare=None,
    ),
    "two_ranks": Contest(
        workload(TEXT, SMALL_LLAMA, rows=8, length=256),
        [Lmexp("ddp", "parallel=ddp hw.devices=2"), Lmexp("fsdp", "parallel=fsdp hw.devices=2")],
        [Peer("Trainer's ddp at its best", "hf_trainer.py", "--compile=model", ranks=2)],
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
