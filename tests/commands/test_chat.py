"""`lmexp chat`, with a model that has learnt two conversations by heart."""

import json
import socket
import subprocess
import sys

import pytest

from tests.harness import ROOT, Command

CHATS = [["a", "Grüße 世界", "and?", "один"], ["b", "no", "and?", "two"]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    chats = (
        [{"role": a, "content": b} for a, b in zip(["user", "assistant"] * 2, each, strict=True)] for each in CHATS
    )
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    data = ["data=chat", "data.path=chats.jsonl", "data.val_fraction=0", "data.pack=false", "train.batch_size=2"]
    model = ["model.width=48", "model.layers=2", "precision=fp32", "train.steps=120", "run.sample_tokens=0"]
    Command(folder)(*data, *model, "run.dir=run")
    return folder / "run"


@pytest.mark.full
def test_replies_follow_the_history_and_come_in_whole_characters(run, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # the command itself has to flush
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # which keeps each write apart
    with ours:
        with theirs:
            command = [sys.executable, "-m", "lmexp", "chat", str(run), "--temperature", "0", "--stop", "ин"]
            subprocess.run(command, input=b"a\r\n\nand?", stdout=theirs, cwd=ROOT, check=True)
        writes = [each.decode() for each in iter(lambda: ours.recv(1000), b"")]
    assert "".join(writes) == "Grüße 世界\nод\n"
    assert writes[:4] == ["G", "r", "ü", "ß"]


@pytest.mark.full
def test_a_long_conversation_loses_whole_turns_and_a_long_prompt_nothing(run):
    def chat(text):
        command = [sys.executable, "-m", "lmexp", "chat", str(run), "--temperature", "0", "--max-tokens", "20"]
        return subprocess.run(command, input=text, text=True, capture_output=True, cwd=ROOT, check=True)

    done = chat("x" * 200 + "\nb\nand?\n")
    assert done.stdout.endswith("\nno\ntwo\n")
    assert "sees every token" in done.stderr and "oldest turns are dropped" in done.stderr


def test_a_model_without_a_template_is_refused(lmexp, small):
    lmexp(*small, "train.steps=1", "run.dir=plain")
    assert "no chat template. Tune it with data=chat" in lmexp("chat", "plain", status=2).stderr
