"""Store what the imported lmexp writes, for later releases to open. Run it once for each format version.

PYTHONPATH=RELEASE python tests/stored/write.py /tmp/runs && mv /tmp/runs tests/stored/vN

The runs record the folder that they were made in, so give one with a neutral path, outside any repository.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from interface import interface
from recipes import (
    HUB_MIXTURE,
    HUB_MODEL,
    MASKED_CHAT,
    OWN_FUNCTION,
    PAUSE,
    RECIPES,
    SWEEP,
    command,
    digest_of_export,
    environment,
)
from transformers import AutoConfig, AutoModelForCausalLM

PLACES = ["harbour", "river", "marsh", "bay", "island"]
TIDES = ["rises at dawn", "falls by noon", "turns at dusk", "is still"]
OWN_CODE = """from lmexp.models import Decoder


def model(vocab_size: int, width: int):
    return Decoder(vocab_size=vocab_size, width=width, layers=1, heads=2, mlp_width=width)
"""


def write_inputs(folder):
    pairs = list(itertools.product(PLACES, TIDES))
    documents = [{"text": f"In the {place} the tide {tide}."} for place, tide in pairs]
    chats = [{"prompt": f"The {place}?", "completion": f"It {tide}."} for place, tide in pairs]
    wrong = [{"role": "user", "content": "The tide?"}, {"role": "assistant", "content": "No.", "train": False}]
    masked = [{"messages": [*wrong, wrong[0], {"role": "assistant", "content": tide}]} for _, tide in pairs]
    for name, records in (("tides", documents), ("chats", chats), ("masked", masked)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "own" / "model").mkdir(parents=True)
    (folder / "own" / "model" / "mine.yaml").write_text("_target_: parts.model\nwidth: 8\n")
    (folder / "own" / "parts.py").write_text(OWN_CODE)
    sizes = {"vocab_size": 257, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["max_position_embeddings"] = 16
    write_hub_model(
        folder, HUB_MODEL, AutoConfig.for_model("opt", word_embed_proj_dim=8, ffn_dim=8, dropout=0.0, **sizes)
    )
    experts = {"num_local_experts": 3, "intermediate_size": 8, "num_key_value_heads": 1}
    write_hub_model(folder, HUB_MIXTURE, AutoConfig.for_model("mixtral", **experts, **sizes))


def write_hub_model(folder, name, config):
    repository, commit = folder / "hub" / f"models--{name.replace('/', '--')}", "1" * 40
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)


def main(folder):
    def lmexp(*arguments):
        subprocess.run([sys.executable, "-m", "lmexp", *arguments], cwd=folder, env=variables, check=True)

    variables, expected = os.environ | environment(folder), {}
    folder.mkdir()
    write_inputs(folder)
    for name in RECIPES:
        lmexp(*command(name), f"run.dir={name}", f"train.stop_at={PAUSE}")
        lmexp(*command(name), "run.dir=scratch/whole")
        lmexp("export", name, "scratch/export")
        records = map(json.loads, (folder / "scratch" / "whole" / "metrics.jsonl").read_text().splitlines())
        expected[name] = {
            "metrics": [{key: value for key, value in each.items() if "perf/" not in key} for each in records],
            "export": digest_of_export(folder / "scratch" / "export"),
        }
        shutil.rmtree(folder / "scratch")
    lmexp(*SWEEP)
    lmexp(*MASKED_CHAT, "run.dir=masked_chat", f"train.stop_at={PAUSE}")
    lmexp(*OWN_FUNCTION, "run.dir=own/run", f"train.stop_at={PAUSE}")
    for name, contents in (("expected", expected), ("interface", interface())):
        (folder / f"{name}.json").write_text(json.dumps(contents, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
