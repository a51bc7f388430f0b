"""Give the peers the very weights and rows that lmexp trains on."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from tools import DATA, LMEXP, path_override

from lmexp.config import compose
from lmexp.data.order import rows_of_step
from lmexp.run import Run


def train_tokenizer(folder: Path) -> list[str]:
    """The overrides for a vocabulary of 32,000, learnt from the benchmark's own text so that none is downloaded."""
    files = [*sorted((DATA / "text").iterdir()), DATA / "chat" / "gsm8k_chat_train.jsonl"]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train(list(map(str, files)), 32000, min_frequency=1, show_progress=False, special_tokens=special)
    tokenizer.save(str(folder / "tokenizer.json"))
    return ["tokenizer=hf", path_override("tokenizer.name", folder / "tokenizer.json")]


def first_pairs(folder: Path) -> list[str]:
    """Few, since lmexp scores them all before its first step."""
    pairs = json.loads((DATA / "preference" / "instruction_preferences.json").read_text())
    (folder / "pairs.json").write_text(json.dumps(pairs[:200]))
    return [path_override("data.path", folder / "pairs.json")]


def questions(folder: Path) -> list[str]:
    chats = map(json.loads, (DATA / "chat" / "gsm8k_chat_train.jsonl").read_text().splitlines())
    (folder / "questions.json").write_text(json.dumps([{"prompt": chat["messages"][:-1]} for chat in chats]))
    return [path_override("data.path", folder / "questions.json")]


def write_inputs(overrides: list[str], folder: Path) -> float:
    """Writes `model/`, perhaps `adapter/`, `steps.pt` and `lr.json`, and returns the model's FLOPs per token."""
    run, start = Run(compose(overrides)), folder / "start"
    # SimPO scores no reference first.
    unmoved = ["optimizer=sgd", "optimizer.lr=0", "train.steps=1", "run.sample_tokens=0", "train.compile=false"]
    unmoved += ["objective.variant=simpo"] * (run.objective.data_kind == "preference")
    unmoved += ["objective.max_new_tokens=1"] * bool(run.objective.samples)
    commands = [[*overrides, *unmoved, path_override("run.dir", start)], ["export", start, folder / "model"]]
    commands += [["export", start, folder / "adapter", "--adapter"]] * bool(run.config["adapter"])
    for arguments in commands:
        subprocess.run([*LMEXP, *arguments], check=True, stdout=sys.stderr)
    (folder / "lr.json").write_text(json.dumps(run.config["optimizer"]["lr"]))

    steps = [
        [
            {key: torch.tensor(getattr(row, key)[: row.tokens]) for key in ("input_ids", "targets", "positions")}
            | {"padding": run.seq_len - row.tokens}
            for row in rows_of_step(run.dataset.train, step, run.batch_sizes, run.config["seed"])
        ]
        for step in range(1, run.steps + 1)
    ]
    torch.save(steps, folder / "steps.pt")
    return run.flops_per_token
