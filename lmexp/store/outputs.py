"""No output goes where it would become part of an input."""

import fnmatch
import os
from pathlib import Path
from typing import Any

from lmexp.dotted_keys import flatten
from lmexp.errors import UserError
from lmexp.store.folder import CONFIG_BACKUP, is_run

RUN_FILES = ("config.yaml", CONFIG_BACKUP, "provenance.json", "metrics.jsonl", "result.json")
RUN_FOLDERS = ("checkpoints", "code", "tokenizer", "source", "kept")


def check_output(name: str, path: Path, config: dict[str, Any] | None = None, is_folder: bool = False) -> None:
    """It may lie in a run's folder, but not among the files that the run writes, nor among `config`'s data."""
    place = Path(os.path.realpath(path.expanduser()))
    for part in (place, *place.parents):
        if part.name in (*RUN_FILES, *RUN_FOLDERS) and is_run(part.parent):
            raise UserError(f"{name} would write into {part}, which is part of a run: choose another place.")
    files = [place / each for each in (*RUN_FILES, "config.json")] if is_folder else [place]
    for key, value in flatten(config or {}).items():
        if key.startswith(("data.", "eval.")) and key.endswith((".path", ".val_path")) and value:
            sources = value if isinstance(value, list) else [value]
            if any(_names(str(source), file) for source in sources for file in files):
                raise UserError(f"{name} lies in {key}={value}, and would be read as data: choose a place outside it.")


def check_answers_files(config: dict[str, Any], run_path: Path | None = None) -> None:
    """`run_path` is the folder of the run that writes them, which may not exist yet."""
    taken = {os.path.realpath(run_path / each): "the run" for each in RUN_FILES} if run_path else {}
    for key, file in answers_files(config).items():
        check_output(f"{key}={file}", Path(file), config)
        if (owner := taken.setdefault(file, key)) != key:
            raise UserError(f"{key}={file} is also written by {owner}: name another file.")


def answers_files(config: dict[str, Any]) -> dict[str, str]:
    named = {key: file for key, file in flatten(config).items() if key.endswith(".answers_file") and file}
    return {key: os.path.realpath(Path(file).expanduser()) for key, file in named.items()}


def _names(source: str, file: Path) -> bool:
    """Whether a folder or a glob covers the file."""
    path = Path(source).expanduser().absolute()
    base = next(each for each in (path, *path.parents) if each.exists())
    pattern = path.relative_to(base).parts or ("**",)
    return file.is_relative_to(base.resolve()) and _matches(file.relative_to(base.resolve()).parts, pattern)


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if not (parts and pattern):
        return not parts and pattern in ((), ("**",))
    if parts[0].startswith("."):  # hidden, and so not read
        return False
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
