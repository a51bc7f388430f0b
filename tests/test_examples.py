"""The shipped sweeps and recipes, shrunk."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.experiments import read_result, write_documents
from tests.harness import read_metrics

EXAMPLES = Path(__file__).parents[1] / "multirun_examples"
TEXT_TO_CHAT = EXAMPLES / "text_to_chat.sh"
JOBS = {
    "learning_rate": 3,
    "muon_vs_adamw": 2,
    "layouts": 5,
    "low_communication": 4,
    "low_bit": 3,
    "optuna": 2,
    "slurm": 1,
    "gated_attention": 2,
    "dynamic_tanh": 2,
    "poly_loss": 2,
}

pytestmark = pytest.mark.full


def commands_of(script, folder=None, **variables):
    """What the script asks of lmexp, as bash expands it."""
    shown = f'exec 3>&1; lmexp() {{ printf "%q " "$@"; echo; }} >&3; source {shlex.quote(str(script))}'
    env = os.environ | {"LAUNCHER": "submitit_local"} | variables
    lines = subprocess.check_output(["bash", "-c", shown], text=True, env=env, cwd=folder)
    return [shlex.split(line) for line in lines.splitlines()]


@pytest.mark.parametrize("script", sorted({*EXAMPLES.glob("*.sh")} - {TEXT_TO_CHAT}), ids=lambda script: script.stem)
def test_example_sweep(lmexp, small, script):
    for command in commands_of(script):
        fewer = ["hydra.sweeper.n_trials=2"] if script.stem == "optuna" else []
        lmexp(*command, *small, *fewer, "seed=0", "train.steps=2")
    jobs = [path.parent for path in (lmexp.folder / "runs" / script.stem).glob("*/result.json")]
    assert [read_result(job)["status"] for job in jobs] == ["finished"] * JOBS[script.stem]


def test_from_text_to_a_chat(lmexp):
    text = ["data=text", f"data.path={write_documents(lmexp.folder / 'text.jsonl', 400)}", "tokenizer.size=280"]
    commands = commands_of(TEXT_TO_CHAT, lmexp.folder, LAYERS="1", SEEDS="0", DIR="my runs")
    for name in ("chats.jsonl", "problems.jsonl"):
        file = lmexp.folder / "my runs" / name
        file.write_text("".join(file.read_text().splitlines(keepends=True)[: 20 if name == "chats.jsonl" else 2]))
    for command in commands:
        done = lmexp(*command, *[*text, "train.steps=2"] * ("tokenizer=bpe" in command))
    table = done.stdout.partition("All metrics")[2]
    assert "gsm8k/exact_match" in table and table.count("(n=1") == 4
    assert "has already finished" in lmexp(*commands[2]).output


def recipe_overrides(recipe, lmexp, real_data):
    """Only model, data source, sizes, intervals, warm-up, precision and hardware."""
    web = ["data=text", f"data.path={real_data}/text/c4_sample.jsonl", "data.seq_len=32", "data.val_documents=4"]
    if recipe == "quantized_llama":
        rows = real_data / "eval" / "hellaswag_activitynet.jsonl"
        return [*web, f"eval.hellaswag.path={rows}", "eval.hellaswag.limit=2"]
    if recipe == "diloco_pipeline":
        return [*web, "schedule.warmup_steps=2", "sync.diloco.every=5"]
    if recipe == "muon_gpt":
        return [*web, "train.batch_size=16"]
    if recipe == "granite_sft":
        return [
            f"data.path={real_data}/chat/sharegpt_dummy_conversation.json",
            "schedule.warmup_steps=2",
            "precision=fp32",
        ]
    import datasets

    text = (real_data / "text" / "tinyshakespeare.txt").read_bytes()
    rows = [list(text[start : start + 33]) for start in range(0, 33 * 200, 33)]
    datasets.Dataset.from_dict({"token_ids": rows}).save_to_disk(lmexp.folder / "rows")
    lmexp("model.width=32", "model.layers=2", "train.steps=1", "eval=none", "run.dir=base")
    return ["data.path=rows", "data.seq_len=32", "init_from=base", "precision=fp32"]


@pytest.mark.parametrize("recipe", ["diloco_pipeline", "granite_sft", "llama_deepspeed", "quantized_llama", "muon_gpt"])
def test_recipe_learns_and_resumes(lmexp, real_data, recipe):
    small = ["model=tiny", "model.width=32", "model.layers=2", "hw=cpu", "train.steps=12", "eval.loss.limit=8"]
    own = recipe_overrides(recipe, lmexp, real_data)
    lmexp(f"experiment={recipe}", *small, *own, "eval.loss.every=3", "train.stop_at=6", "run.dir=run")
    lmexp("resume", "run")
    losses = read_metrics(lmexp.folder / "run", "val/loss")
    assert len(losses) == 4 + any(each.startswith("init_from=") for each in own) and losses[-1] < losses[0]


def test_shakespeare_reaches_nanogpts_loss_and_writes_in_its_style(lmexp, real_data):
    text = real_data / "text" / "tinyshakespeare.txt"
    lmexp("experiment=shakespeare", f"data.path={text}", "run.dir=run")
    assert read_result(lmexp.folder / "run")["metrics"]["val/loss"] <= 1.898
    words = lmexp("generate", "run", "--prompt", "ROMEO:\n", "--max-tokens", 400).stdout.split()
    known = set(text.read_text().split())
    assert sum(word in known for word in words) > len(words) / 2
