"""In each turn, greedy replies to 64 questions from SmolLM2-135M-Instruct, by lmexp or by transformers."""

import json
import os
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path

import torch
from common import parser, quickest_dtype
from transformers import AutoModelForCausalLM, AutoTokenizer
from turns import WARM_UP_TURNS, report

MODEL, PROMPTS, MOST_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 64
Writer = Callable[[list[list[int]]], list[str]]


def with_lmexp(device: str, precision: str) -> Writer:
    import lmexp
    from lmexp.models import generate_texts

    model, tokenizer = lmexp.load(MODEL, f"hw={device}", f"precision={precision}")
    return lambda prompts: generate_texts(model, tokenizer, prompts, max_tokens=MOST_TOKENS, temperature=0)


def with_transformers(device: str, precision: str) -> Writer:
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype={"bf16": torch.bfloat16, "fp32": torch.float32}[precision]
    )
    model, tokenizer = model.to(device), AutoTokenizer.from_pretrained(MODEL, padding_side="left")

    def write(prompts: list[list[int]]) -> list[str]:
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(device)
        ids = model.generate(**batch, max_new_tokens=MOST_TOKENS, do_sample=False)
        return tokenizer.batch_decode(ids[:, batch["input_ids"].size(1) :], skip_special_tokens=True)

    return write


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--lmexp", action="store_true")
    args = options.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tasks = json.loads(Path(os.environ["LMEXP_TEST_DATA"], "preference", "instruction_preferences.json").read_text())
    chats = [
        [{"role": "user", "content": f"{each['instruction']}\n{each['input']}"}] for each in islice(tasks, PROMPTS)
    ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    precision = "fp32" if quickest_dtype(args.device) == torch.float32 else "bf16"
    write = (with_lmexp if args.lmexp else with_transformers)(args.device, precision)

    first = args.inputs.with_name("replies.json")  # those of the entrant that started first
    for turn in count(1):
        replies = write(prompts if turn >= WARM_UP_TURNS else prompts[:2])
        if turn == WARM_UP_TURNS and not first.exists():
            first.write_text(json.dumps(replies))
        same = sum(map(str.__eq__, replies, json.loads(first.read_text()))) if first.exists() else 0
        tokens = sum(map(len, tokenizer(replies)["input_ids"]))
        report({"tokens": turn * tokens, "outcome": f"{same} replies are lmexp's"})


if __name__ == "__main__":
    main()
