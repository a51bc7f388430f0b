"""Whether each default for trained weights improves its own validation metric on SmolLM2-135M-Instruct.

python benchmarks/tuning_defaults.py CHATS.jsonl PAIRS.json [CASE ...]

The optimizer, the rate and the length are the defaults. The batches are small, so that little data gives many updates.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import lmexp

MODEL = "model=hf model.name=HuggingFaceTB/SmolLM2-135M-Instruct run.sample_tokens=0 precision=fp32"
CHAT = "data=chat data.path={}/chats.jsonl data.val_fraction=0.25 train.batch_size=1"
DPO = "objective=dpo data=preference data.path={}/pairs.jsonl data.val_fraction=0.25 train.batch_size=1"
GRPO = (
    "objective=grpo objective.max_new_tokens=8 data=prompts data.chat=true data.path={}/sums.jsonl "
    "data.val_fraction=0.5 train.batch_size=2"
)
CASES = {
    "chat": CHAT,
    "chat_lora": f"{CHAT} adapter=lora",
    "dpo": DPO,
    "dpo_lora": f"{DPO} adapter=lora",
    "grpo": GRPO,
    "grpo_lora": f"{GRPO} adapter=lora",
    "chat_muon": f"{CHAT} optimizer=muon",
    "chat_sgd": f"{CHAT} optimizer=sgd",
}


def write_data(folder: Path, chats: Path, pairs: Path) -> None:
    numbers = random.Random(0).sample([(a, b) for a in range(1, 10) for b in range(1, 10)], 40)
    files = {
        "chats": map(json.loads, chats.read_text().splitlines()[:28]),
        "pairs": json.loads(pairs.read_text())[:50],
        "sums": ({"prompt": f"What is {a} plus {b}?", "answer": a + b} for a, b in numbers),
    }
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def main() -> None:
    chats, pairs, *names = sys.argv[1:]
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            write_data(Path(folder), Path(chats), Path(pairs))
            run = lmexp.train(*f"{MODEL} {CASES[name].format(folder)} run.dir={folder}/run".split())
            metric, rate = run.config["run"]["metric"], run.config["optimizer"]["lr"]
            before, after = run.metrics[0][metric], run.last_metrics[metric]
            print(f"| {name} | {rate:g} | {run.step} | `{metric}` | {before:.3f} | {after:.3f} |", flush=True)


if __name__ == "__main__":
    main()
