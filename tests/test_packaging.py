"""Installed outside the checkout, lmexp trains."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.experiments import read_result

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.full


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    for name in ("lmexp", "conf"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__", "conf"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def install_and_train(requirement, folder):
    """In a new environment that borrows this one's dependencies, but not its editable lmexp."""
    call(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    borrowed = Path(pytest.__file__).parents[1]
    (next((folder / "env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    python, env = folder / "env" / "bin" / "python", os.environ | {"PYTHONPATH": ""}
    call(
        python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement, env=env
    )
    assert str(folder / "env") in call(python, "-c", "import lmexp.conf as c; print(c.__file__)", cwd=folder, env=env)
    overrides = ["model.width=16", "train.steps=2", "eval.loss.limit=2", "parallel=ddp", "run.dir=run"]
    call(python.with_name("lmexp"), *overrides, cwd=folder, env=env)
    assert read_result(folder / "run")["status"] == "finished"


def test_from_a_wheel(source, tmp_path):
    files = {path.relative_to(source).as_posix() for path in source.glob("*/**/*.*")}
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name if name.startswith("lmexp/") else f"lmexp/{name}" for name in files} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    install_and_train(wheel, tmp_path)


def test_from_a_git_url(source, tmp_path):
    for arguments in (["init"], ["add", "."], ["commit", "-m", "copy"]):
        call("git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments, cwd=source)
    install_and_train(f"git+{source.as_uri()}", tmp_path)


def test_a_default_run_loads_no_library_that_it_does_not_use(tmp_path):
    script = "import sys; from lmexp.commands import main; main(); print(*sys.modules)"
    overrides = ["model.width=16", "train.steps=1", "eval.loss.limit=1", "run.sample_tokens=2"]
    loaded = set(call(sys.executable, "-c", script, *overrides, cwd=tmp_path).splitlines()[-1].split())
    assert "torch" in loaded
    assert not loaded & {"transformers", "datasets", "wandb", "deepspeed", "torchao", "scipy", "matplotlib"}


@pytest.mark.parametrize("argument", ["--help", "train.stpes=1", "model.widht=1"])
def test_help_and_a_misspelt_key_wait_for_no_large_library(tmp_path, argument):
    script = "import sys; from lmexp.commands import main\ntry: main()\nfinally: print(*sys.modules); sys.exit()"
    loaded = set(call(sys.executable, "-c", script, argument, cwd=tmp_path).splitlines()[-1].split())
    assert "hydra" in loaded and not loaded & {"torch", "numpy"}
