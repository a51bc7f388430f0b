"""Tab, in real shells on a terminal, and the candidates behind it."""

import os
import pty
import select
import shutil
import subprocess
import sys

import pytest

from lmexp.commands import completion
from tests.harness import ROOT, TIMEOUT_SECONDS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    files = {
        "my book (1).txt": "",
        "runs/first/config.yaml": "",
        "mine/optimizer/signum.yaml": "_target_: signum.make",
        "mine/signum.py": "print('loading')\ndef make(params, seed=0, smoothing=0.9): ...",
        "yaml.py": "raise SystemExit('Tab ran a file of the current folder')",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("re", "replay reproduce resume"),
        ("opt", "optimizer. optimizer="),
        ("plan re", ""),
        ("optimizer=mu", "optimizer=muon optimizer=muon_short"),
        ("sync=[diloco,s", "sync=[diloco,sparta"),
        ("+data@data.sources.web=to", "+data@data.sources.web=tokens"),
        ("hydra/la", "hydra/launcher="),
        ("optimizer.a", "optimizer.adamw."),
        ("optimizer=adamw optimizer.a", "optimizer.amsgrad="),
        ("-m seed=0,1 ++train.sto", "++train.stop_at="),
        ("experiment=muon_gpt data=stdlib data.s", "data.seq_len="),
        ("-cd mine optimizer=si", "optimizer=signum"),
        ("--config-dir mine optimizer=signum optimizer.", "optimizer._target_= optimizer.smoothing="),
        ("--mu", "--multirun"),
        ("--cfg ", "all hydra job"),
        ("fork --s", "--step"),
        ("export --dtype f", "float16 float32"),
        ("fork --step 5 runs/first parallel=h", "parallel=hsdp"),
        # The shell completes these, as paths.
        ("data.path=", ""),
        ("--config-dir ", ""),
        ("fork --step 5 ru", ""),
        ("export runs/first ", ""),
        ("compare runs/first ru", ""),
    ],
)
def test_candidates(folder, capsys, line, expected):
    completion.main(["-sc", "query", f"lmexp {line}", line.rpartition(" ")[2]])
    assert capsys.readouterr().out.split() == expected.split()


# An X after a Tab shows whether a space was added.
TYPED = {
    "resu\tru\tfi\t parallel=hs\tX": ["resume", "runs/first", "parallel=hsdp", "X"],
    "--mul\tprec\tfp3\toptimizer=adamw,sg\ttrain.sto\t5": [
        *("--multirun", "precision=fp32", "optimizer=adamw,sgd", "train.stop_at=5")
    ],
    "data.path=my\t": ["data.path=my book (1).txt"],
}


@pytest.mark.full
@pytest.mark.parametrize("shell", [["bash", "--norc", "-i"], ["zsh", "-f", "-i"]], ids=lambda words: words[0])
def test_tab_in_a_real_shell(folder, capsys, shell):
    if not shutil.which(shell[0]):
        pytest.skip(f"{shell[0]} is not installed")
    completion.main(["-sc", f"install={shell[0]}"])
    (folder / "install").write_text(capsys.readouterr().out + "lmexp() { printf '%s\\n' \"$@\" >>typed; }\n")
    terminal, other_end = pty.openpty()
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "xterm", "PYTHONPATH": str(ROOT), "PS1": "ready>"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
    with subprocess.Popen(shell, env=env, start_new_session=True, **streams) as process:
        os.close(other_end)
        try:
            for line in ("", ". ./install\n", *(f"lmexp {keys}\n" for keys in TYPED)):
                os.write(terminal, line.encode())
                shown = b""
                while b"ready>" not in (shown.partition(b"\n")[2] if line else shown):
                    assert select.select([terminal], [], [], TIMEOUT_SECONDS)[0], shown
                    shown += os.read(terminal, 4096)
        finally:
            process.kill()
            os.close(terminal)
    typed = [word.rstrip("/") for word in (folder / "typed").read_text().splitlines()]
    assert typed == [word for words in TYPED.values() for word in words]


def test_an_unknown_shell_is_refused(lmexp):
    assert "install=zsh" in lmexp("--shell-completion", "install=csh", status=2).stderr
