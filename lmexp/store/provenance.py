"""What a run depends on beyond its config: code and packages."""

import importlib.metadata
import platform
import shutil
import subprocess
from itertools import islice
from typing import Any

from lmexp.store.code import PACKAGE, checksum_of

PACKAGES = [
    "lmexp",
    "torch",
    "numpy",
    "hydra-core",
    "omegaconf",
    "transformers",
    "tokenizers",
    "datasets",
    "torchdata",
    "deepspeed",
    "torchao",
]
DIFF_LIMIT_CHARACTERS = 1_000_000


def describe_software(own_code: dict[str, str]) -> dict[str, Any]:
    code = {"lmexp": checksum_of(PACKAGE.rglob("*.py"))} | own_code
    return {"packages": _versions(), "code": code, "git": _git()}


def _versions() -> dict[str, str]:
    """Of a package that is installed twice, the first on the path is the one imported."""
    found = (each for name in PACKAGES for each in islice(importlib.metadata.distributions(name=name), 1))
    return {"python": platform.python_version()} | {each.name: each.version for each in found}


def _git() -> dict[str, str] | None:
    """Of the working directory, if it is in a repository."""

    def ask(*arguments: str) -> str:
        done = subprocess.run(["git", *arguments], capture_output=True, encoding="utf-8", errors="replace")
        return done.stdout if done.returncode == 0 else ""

    if not shutil.which("git") or not (commit := ask("rev-parse", "HEAD").strip()):
        return None
    return {"commit": commit, "diff": ask("diff", "--no-ext-diff", "HEAD")[:DIFF_LIMIT_CHARACTERS]}
