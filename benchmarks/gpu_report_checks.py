"""What `gpu_report.py` runs, most valuable first, and the synthetic files that those runs read."""

import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Tolerance(NamedTuple):
    """Of the largest relative difference in any step."""

    loss: float
    grad_norm: float


EXACT, ROUNDED = Tolerance(1e-4, 1e-3), Tolerance(1e-2, 0.1)  # those of `lmexp verify`, for fp32 and for 16 bits
ADAPTIVE = Tolerance(1e-3, 1e-2)  # fp32 under Muon or Adam, which magnify the last bit of a small gradient
COARSE = Tolerance(3e-2, 0.3)  # where rounding decides between experts or between a few levels


@dataclass(frozen=True)
class Training:
    """Timed at full size, and its peak memory held to `lmexp plan`."""

    settings: str
    vocabulary: int

    def overrides(self, tiny: bool) -> list[str]:
        """`train.steps` is never reached, so no checkpoint is written."""
        size = TINY_VOCABULARY if tiny else self.vocabulary
        data = f"tokenizer=bytes model.vocab_size={size} data=tokens data.path=tokens_{size}.npy"
        return f"{self.settings} {data} train.steps=100 eval=none run.sample_tokens=0 {TINY * tiny}".split()


@dataclass(frozen=True)
class Generation:
    """Timed at full size, from random weights."""

    settings: str

    def overrides(self, tiny: bool) -> list[str]:
        return f"{self.settings} {f'{TINY} model.vocab_size={TINY_VOCABULARY}' * tiny}".split()


@dataclass(frozen=True)
class Agreement:
    """A small model trains on the device, and on the CPU in fp32, uncompiled and in one process."""

    both: str = ""
    device: str = ""  # changes how the run is carried out, and so should not change the curve
    tolerance: Tolerance = EXACT
    needs: str | None = None  # a package of an extra
    hides_compiler: bool = False

    def overrides(self) -> list[str]:
        return f"{SMALL} {'' if 'data=' in self.both else TEXT} {self.both}".split()


Check = Training | Generation | Agreement

TINY_VOCABULARY = 512
TINY = "model.layers=2 model.width=64 model.heads=2 model.kv_heads=1 model.mlp_width=128 "
TINY += "data.seq_len=32 train.batch_size=4"
LLAMA = "model=llama3_1b optimizer=adamw data.seq_len=2048 train.batch_size=8"

STEPS = 8
# Large starting weights, so that attention is far from uniform and a wrong mask shows.
SMALL = "model.layers=2 model.width=128 model.heads=4 model.kv_heads=2 model.mlp_width=256 model.init_std=0.1 "
SMALL += f"train.steps={STEPS} train.batch_size=4 schedule=constant run.sample_tokens=0 precision=fp32 "
# Adam or clipping would hide a wrongly scaled gradient, and a higher rate would let rounding part the curves.
SMALL += "optimizer=sgd optimizer.lr=0.01 train.clip_norm=null"
TEXT = "data=text data.path=text.jsonl data.seq_len=256 data.val_fraction=0.02"  # two tiles of flex attention
PACKED = "data.isolate_documents=true"
PAIRS = "data=preference data.path=pairs.jsonl data.seq_len=256"
CHATS = "data=chat data.path=chats.jsonl data.seq_len=256"
PROMPTS = "data=prompts data.path=prompts.jsonl objective.max_new_tokens=8"  # the later ones by a CUDA graph
VOWEL = "objective.reward._target_=lmexp.objectives.Pattern objective.reward.regex='[aeiou]'"
TEACHER = "cpu_uncompiled"  # the folder of that check's reference
BF16 = "precision=bf16_mixed"
INT8_WEIGHTS, ADAM_RATE = "quantize=int8_weights optimizer=adamw_8bit", "optimizer.lr=0.001"  # it takes no SGD

CHECKS: dict[str, Check] = {
    "modern": Training("experiment=modern model.layers=12 ~tokenizer.size", 2**15),
    "llama_1b": Training(LLAMA, 128256),
    "generation": Generation("model=llama3_1b"),
    "llama_1b_lora": Training(f"{LLAMA} adapter=lora", 128256),
    "uncompiled": Agreement(device="train.compile=false"),
    "compiled": Agreement(device="train.compile=true"),
    "bf16": Agreement(device=BF16, tolerance=ROUNDED),
    "fp16": Agreement(device="precision=fp16_mixed", tolerance=ROUNDED),
    "packed_rows": Agreement(PACKED, BF16, ROUNDED),
    "modern_parts": Agreement("model=modern model.zero_init_outputs=false"),
    "experts": Agreement("model/mlp=moe"),
    "experts_bf16": Agreement("model/mlp=moe", BF16, COARSE),
    "sliding_window": Agreement(f"{PACKED} model.sliding_window=16 model.full_attention_layers=2"),
    "fp8": Agreement("quantize=fp8", BF16, COARSE, needs="torchao"),
    "lora": Agreement(f"{CHATS} adapter=lora"),
    "qlora": Agreement(f"{CHATS} adapter=lora adapter.base=nf4", BF16, ROUNDED),
    "dpo": Agreement(f"{PAIRS} objective=dpo optimizer.lr=0.003"),
    "grpo": Agreement(f"{PROMPTS} objective=grpo {VOWEL}"),
    "distillation": Agreement(f"objective=distill objective.teacher={TEACHER}"),
    "int8_mixed": Agreement("quantize=int8_mixed", BF16, ROUNDED, needs="torchao"),
    "bitnet": Agreement("quantize=bitnet", BF16, COARSE, needs="torchao"),
    "int8_weights": Agreement(f"{INT8_WEIGHTS} {ADAM_RATE}", "precision=bf16", ROUNDED, needs="torchao"),
    "adamw_bf16_sr": Agreement(f"optimizer=adamw {ADAM_RATE}", "precision=bf16 optimizer=adamw_bf16_sr", ROUNDED),
    "fsdp_offload": Agreement(device="parallel=fsdp parallel.offload=true"),
    "fsdp_muon": Agreement("optimizer=muon", "parallel=fsdp", ADAPTIVE),
    "zero_2": Agreement(device="parallel=deepspeed parallel.zero_stage=2 train.micro_batch_size=2", needs="deepspeed"),
    "flex_fallback": Agreement(PACKED, "train.compile=false", hides_compiler=True),
    "kto": Agreement(f"{PAIRS} objective=kto optimizer.lr=0.003"),
    "reward_model": Agreement(f"{PAIRS} objective=reward_model"),
    "checkpointing": Agreement(device="train.activation_checkpointing=true"),
    "selective_checkpointing": Agreement(device="train.activation_checkpointing=selective"),
}


def write_inputs(folder: Path, tiny: bool) -> None:
    """Random ids for timing, and text with enough order that a few steps learn from it."""
    sizes = {each.vocabulary for each in CHECKS.values() if isinstance(each, Training)}
    for size in {TINY_VOCABULARY} if tiny else sizes:
        ids = np.random.default_rng(0).integers(size, size=2**14 if tiny else 2**23, dtype=np.uint32)
        np.save(folder / f"tokens_{size}.npy", ids)
    draw = random.Random(0)

    def words(most: int) -> str:
        known = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
        return " ".join(draw.choices(known, k=draw.randint(2, most)))

    def write(name: str, rows: Iterable[dict[str, str]]) -> None:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    write("text", ({"text": words(30)} for _ in range(300)))
    write("chats", ({"instruction": words(6), "output": words(12)} for _ in range(200)))
    write("pairs", ({"prompt": words(6), "chosen": f" {words(6)}", "rejected": words(6).upper()} for _ in range(200)))
    write("prompts", ({"prompt": words(4)} for _ in range(100)))
