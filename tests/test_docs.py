"""The manual's commands work as they are written, and its links and its map lead somewhere."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.experiments import WORDS, read_result, write_documents
from tests.harness import read_metrics
from tests.scaling.simulated import pairs, write_table
from tests.tuning.support import write_lines

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WORKED_EXAMPLE = ROOT / "docs" / "guides" / "writing-other-components.md"
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)

# A command in a block is run, unless it needs a launcher, a device or hub data: then it is planned, like those in text.
PLANNED = re.compile(r"^(srun|torchrun|deepspeed) |\bhw=(cuda|gaudi)|\beval=\S*(hellaswag|arc_easy|piqa)")
HUB_MODEL = re.compile(r"gpt2|SmolLM2|experiment=(lora|dpo|grpo)\b")

SMALL_LADDER = ["model.layers=1", "data.seq_len=16", "eval.loss.limit=16", "train.batch_size=4", "--budget", "4e9"]

# What each command prints when it works. The others train, and are held to their results.
PRINTS = {
    "--cfg": r"_target_: lmexp\.",
    "chat": r"\A\Z",  # nobody types
    "compare": r"\b(best|ahead, but not clearly)\b",
    "data": "«.+»",
    "diff": r"The curves part at step \d",
    "eval": r"(loss|value|exact_match)\W+\d+\.\d",
    "export": "which (plain transformers|peft) loads",
    "generate": r"\S",
    "ladder": r"About \d+ runs and [^\n]*(, in \S+\s*\Z|.*its compute multiplier is)",
    "plan": "memory per device|layouts estimated to fit",
    "replay": r"highest cross-entropy.*lmexp fork",
    "runs": r"finished\s+\d",
    "scaling": "its compute multiplier is",
    "verify": r"\A(?!.*skipped).*(Every (chosen )?case that applies trains the same model|its rates can transfer)",
}


def commands_among(lines):
    return [shlex.split(line, comments=True) for line in lines if re.search(r"(^|\s)lmexp(\s|$)", line.split("#")[0])]


def commands_in_blocks(page):
    blocks = [text for language, text in BLOCK.findall(page.read_text()) if language in ("bash", "sh")]
    return commands_among("".join(blocks).replace("\\\n", " ").splitlines())


def commands_in_text(page):
    spans = re.findall(r"`([^`]+)`", BLOCK.sub("", page.read_text()))
    return commands_among(dict.fromkeys(spans))


def subcommand_of(words):
    return next(iter(words[words.index("lmexp") + 1 :]), "train")


def sizes_for(words):
    """Overrides that make a new run small."""
    given = dict(word.split("=", 1) for word in words if "=" in word)
    sizes = ["train.batch_size=4", "data.seq_len=64", "eval.loss.limit=4", "run.sample_tokens=0"]
    if given.get("experiment") in ("grpo_toy", "tools_toy"):
        sizes.remove("data.seq_len=64")
    if given.get("experiment") == "grpo":
        sizes += ["objective.group_size=2"]
    if given.get("experiment") == "dpo":
        sizes += ["data.seq_len=96"]
    if given.get("model") != "hf" and given.get("experiment") not in ("lora", "dpo", "grpo"):
        sizes += ["model.width=48", "model.layers=2"]
    if "seed" in given:
        sizes += ["seed=0"]
    if "train.tokens" in given:
        sizes += ["train.tokens=500"]
    elif not {"train.steps", "train.stop_at"} <= given.keys():
        sizes += [f"train.steps={int(given.get('train.stop_at', 0)) + 2}"]
    return sizes


def trains_a_ladder(words):
    return subcommand_of(words) == "ladder" and "--dry-run" not in words


def results_in(folder):
    return {(path.parent, path.stat().st_mtime_ns) for path in folder.rglob("result.json")}


def run(lmexp, words):
    assert words[0] == "lmexp", f"say how to test this: {shlex.join(words)}"
    name = subcommand_of(words)
    is_new = name not in (*PRINTS, "resume", "fork", "reproduce") and "model=shift" not in words
    before = results_in(lmexp.folder)
    done = lmexp(*words[1:], *(sizes_for(words) if is_new else SMALL_LADDER * trains_a_ladder(words)))
    if name in PRINTS:
        assert re.search(PRINTS[name], done.stdout, re.DOTALL), done.output
        assert done.stdout.strip() not in words, "it only echoed the prompt"
        return
    statuses = {read_result(folder)["status"] for folder, _ in results_in(lmexp.folder) - before}
    assert statuses == {"stopped" if "train.stop_at=" in shlex.join(words) else "finished"}, done.output
    if name == "reproduce":
        assert "identical to the original's" in done.output


def plan(lmexp, words):
    """The subcommand exists and has these flags, and the overrides, at a sweep's first point, pass `lmexp plan`."""
    arguments = words[words.index("lmexp") + 1 :]
    subcommand = [word for word in arguments[:1] if word.isalpha()]
    flags = {word.strip("[]") for word in arguments if re.match(r"\[?-", word)} - {"--help"}
    if subcommand or flags:
        assert flags <= set(re.findall(r"-[\w-]+", lmexp(*subcommand, "--help").stdout)), shlex.join(words)
    if overrides := [re.sub(r"=([\w.]+),.*", r"=\1", word) for word in arguments if "=" in word]:
        assert "memory per device" in lmexp("plan", *overrides).stdout


def follow(lmexp, commands):
    for words in commands:
        (plan if PLANNED.search(" ".join(words)) and subcommand_of(words) != "plan" else run)(lmexp, words)


def write_files_of(page, folder):
    for name, text in re.findall(r"`(mine/\S+)`\n\n```\w+\n(.*?)```", page.read_text(), re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(autouse=True)
def a_readers_machine(request, tmp_path, monkeypatch):
    """The files that the pages name, no GPU, and the hub only for the tests that say so."""
    (tmp_path / "multirun_examples").symlink_to(ROOT / "multirun_examples")
    for name in ("book.txt", "tinyshakespeare.txt"):
        (tmp_path / name).write_text(f"{' '.join(WORDS)}\n" * 50)
    write_documents(tmp_path / "corpus.jsonl", count=400)
    replies = [f"You mean {word}." for word in WORDS]  # from a random word alone, a model learns only to stop at once
    chats = ([{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a in WORDS for b in replies)
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    write_lines(tmp_path / "pairs.jsonl", ({"instruction": word, "chosen": "yes", "rejected": "no"} for word in WORDS))
    votes = ({"instruction": word, "output": "yes", "label": number % 2} for number, word in enumerate(WORDS))
    write_lines(tmp_path / "votes.jsonl", votes)
    write_lines(tmp_path / "problems.jsonl", [{"question": "What is 2 + 2?", "answer": "#### 4"}])
    draw, columns = np.random.default_rng(0), ["variant", "parameters", "tokens", "loss", "seed"]
    write_table(tmp_path / "results.csv", pairs("baseline", draw) + pairs("idea", draw), columns)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if "_with_the_hub" not in request.node.name:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def readings():
    for page in PAGES:
        if page != WORKED_EXAMPLE and (commands := commands_in_blocks(page)):
            needs_hub = any(HUB_MODEL.search(" ".join(words)) for words in commands)
            yield pytest.param(page, commands, id=page.stem + "_with_the_hub" * needs_hub)


@pytest.mark.full
@pytest.mark.usefixtures("wandb_server")
@pytest.mark.parametrize(("page", "commands"), list(readings()))
def test_a_pages_commands_run_in_order(lmexp, page, commands):
    write_files_of(page, lmexp.folder)
    follow(lmexp, commands)


@pytest.mark.full
def test_the_python_page_runs_as_a_script(tmp_path):
    blocks = BLOCK.findall((ROOT / "docs" / "guides" / "python.md").read_text())
    (tmp_path / "page.py").write_text("\n".join(text for language, text in blocks if language == "python"))
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert [read_result(folder)["status"] for folder in (tmp_path / "runs").iterdir()] == ["finished"] * 3


@pytest.mark.full
def test_the_examples_of_extending(lmexp):
    write_files_of(WORKED_EXAMPLE, lmexp.folder)
    follow(lmexp, commands_in_blocks(WORKED_EXAMPLE))
    (folder,) = (path for path, _ in results_in(lmexp.folder) if "surprise/nats" in read_result(path)["metrics"])
    losses = read_metrics(folder, "train/loss")
    assert losses[-1] < losses[0] / 2
    assert 0 < read_result(folder)["metrics"]["surprise/nats"] < 7 * losses[0] / 2
    assert lmexp("reproduce", folder, "--json").json["first_difference"] is None  # with no --config-dir


@pytest.mark.full
@pytest.mark.parametrize("command", sorted({shlex.join(words) for page in PAGES for words in commands_in_text(page)}))
def test_a_command_in_the_text_is_sound(lmexp, command):
    plan(lmexp, shlex.split(command))


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_in(target)


def test_the_readme_lists_every_page():
    manual = PAGES[0].read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in manual] == []


def test_the_map_names_each_part_of_the_package_and_no_missing_file():
    package, text = ROOT / "lmexp", (ROOT / "docs" / "architecture.md").read_text()
    parts = {f"{path.parent.name}/" for path in package.glob("*/__init__.py")}
    parts |= {path.name for path in package.glob("[!_]*.py")}
    first_column = "".join(re.findall(r"^\| `[^|]*", text, re.MULTILINE))
    assert set(re.findall(r"`(\w+(?:/|\.py))`", first_column)) == parts
    assert [name for name in re.findall(r"`([\w/]+\.py)`", text) if not (package / name).exists()] == []
