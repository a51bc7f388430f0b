"""Weights run through the code that trained them, unless the user gives other code. No copy of it holds a secret."""

import shlex
from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path

from lmexp.config import Config
from lmexp.config.keys import key_of, start_of
from lmexp.config.schedules import as_trained
from lmexp.config.schema import check_plain_keys
from lmexp.config.stored import checked_config, without_stray_sizes
from lmexp.console import warn_once
from lmexp.errors import UserError
from lmexp.imports import read
from lmexp.store import Checkpoint, RunFolder, is_run
from lmexp.store.checkpoint import list_checkpoints
from lmexp.store.code import copy_path
from lmexp.store.kept import home_of
from lmexp.store.secrets import lines_with_secrets
from lmexp.user_code import (
    MAIN,
    Sources,
    checksums_of,
    import_roots,
    imported_sources,
    inline_checksums,
    inline_folder,
    is_copy,
    locate_sources,
    root_of,
)

MODEL_GROUPS = ("model", "quantize")
WATCHING = ("logger", "monitor", "eval")  # in a notebook these fill lists, which would count as edits


class Edits:
    """How the code that `config` would run differs from the code that trained a run up to `step`."""

    def __init__(self, config: Config, folder: RunFolder, step: int | None, groups: Collection[str] = ()) -> None:
        recorded = folder.own_code(step)
        self.run = folder.path.absolute()
        self.copy = copy_path(self.run, recorded)
        if groups or not self.copy.is_dir():  # the first release recorded files that no component imports
            used = imported_sources(config, groups)
            recorded = {name: each for name, each in recorded.items() if name in used or name.startswith(MAIN)}
        files = locate_sources(recorded, import_roots(config))
        trained = {group: config[group] for group in groups or config if group not in WATCHING}
        present = checksums_of(files) | inline_checksums(trained | {"run": config["run"]})
        self.gone = [name for name in recorded if name not in present and not name.startswith(MAIN)]
        self.folders = {  # of each edited file
            name: root_of(name, files[name]) if name in files else inline_folder()
            for name in recorded
            if present.get(name, recorded[name]) != recorded[name]
        }

    def __bool__(self) -> bool:
        return bool(self.folders or self.gone)

    def __str__(self) -> str:
        return f"Your code has changed since it trained {self.run}: {', '.join([*self.folders, *self.gone])}."

    @property
    def can_be_undone(self) -> bool:
        return self.copy.is_dir() and not any(name.startswith(MAIN) for name in self.folders)

    @property
    def flags(self) -> list[str]:
        """Those that choose the edited code."""
        return [word for each in dict.fromkeys(self.folders.values()) for word in ("--config-dir", str(each))]

    def not_in(self, config_dirs: Sequence[str]) -> list[str]:
        given = [Path(each).resolve() for each in config_dirs]
        return [name for name, folder in self.folders.items() if folder.resolve() not in given]

    def require_chosen(self, config_dirs: Sequence[str]) -> None:
        old = f"To use the run's copy, add --config-dir {shlex.quote(str(self.copy))}"
        old = old if self.can_be_undone else "The run has no copy of that code: to use it, undo the edit."
        if self.not_in(config_dirs):
            raise UserError(f"{self}\n{old}\nTo use the code as it is now, add {shlex.join(self.flags)}")
        if self:
            warn_once(f"{self} Its weights now run through the code that you gave. {old}")


def runnable_config(
    folder: RunFolder, config_dirs: Sequence[str], step: int | None = None, unused: Collection[str] = ()
) -> Config:
    """The run's config, which imports the code that trained it up to `step`. The caller replaces `unused` groups."""
    config = as_trained(checked_config(folder), folder, step)
    given = [str(Path(each).absolute()) for each in config_dirs]
    stored = [each for each in config["run"]["import_paths"] if not is_copy(Path(each))]
    paths = config["run"]["import_paths"] = list(dict.fromkeys([*given, *stored]))
    used = {group: node for group, node in config.items() if group not in unused}
    edits = Edits(used, folder, step)
    if edits and edits.can_be_undone and edits.not_in(given) == list(edits.folders):
        paths.insert(0, str(edits.copy))
        other = f" To use the code as it is now, add {shlex.join(edits.flags)}" if edits.folders else ""
        warn_once(f"{edits} Using the run's copy, in {edits.copy}.{other}")
    else:
        edits.require_chosen(given)
    if not folder.config_backup and not config["model"]["_target_"].startswith("lmexp."):  # of the first release
        check_plain_keys(config)  # which makes the model importable
        config["model"] = without_stray_sizes(config["model"])
    return config


def check_code(config: Config, folder: RunFolder, command: list[str], is_job: bool) -> None:
    """Before `command` trains in `folder`, as its one run or as a job of its sweep."""
    source = Path(start_of(config))
    has_ended = folder.started and (folder.result or {}).get("status") in ("finished", "diverged")
    if folder.started and (has_ended or list_checkpoints(folder.checkpoints_path)):
        if command[1:2] != ["resume"] and (edits := Edits(config, folder, None)):  # a resume has chosen its code
            raise UserError(f"{edits}\n{_choices(edits, folder, command, is_job)}")
    elif (parent := home_of(source)) != source and is_run(parent):
        edits = Edits(config, RunFolder(parent), Checkpoint(source).step, MODEL_GROUPS)
        edits.require_chosen(config["run"]["import_paths"])
    sources, kept = imported_sources(config), folder.own_code().items() if folder.started else ()
    refuse_secrets({name: sources[name] for name, _ in checksums_of(sources).items() - kept}, "A run")


def _choices(edits: Edits, folder: RunFolder, command: list[str], is_job: bool) -> str:
    path, result = str(folder.path), folder.result or {}
    old = [*command, "--config-dir", str(edits.copy)] if is_job else ["lmexp", "resume", path]
    new = ["lmexp", "fork" if result.get("status") in ("finished", "diverged") else "resume", path, *edits.flags]
    new += [f"train.steps={2 * result['step']}"] if result.get("status") == "finished" else []
    typed = [each for each in command if key_of(each) == "run.dir"]
    taken = typed[-1].partition("=")[2].strip("'").rstrip("/") if typed else str(folder.path.parent if is_job else path)
    free = next(name for number in count(2) if not Path(name := f"{taken}_{number}").expanduser().exists())
    choices = {
        "go on with the run's copy": edits.can_be_undone and old,
        "go on with the new code": edits.flags and new,
        "start afresh": [*(each for each in command if each not in typed), f"run.dir={free}"],
    }
    return "\n".join(f"To {choice}: {shlex.join(words)}" for choice, words in choices.items() if words)


def refuse_secrets(sources: Sources, holder: str, then: str = "") -> None:
    if places := [f"{file}:{line}" for file in sorted(sources.values()) for line in lines_with_secrets(read(file))]:
        raise UserError(
            f"{holder} keeps a copy of your code, and there is a credential in it:\n"
            + "".join(f"  {place}\n" for place in places)
            + f'Read it from the environment instead, as in os.environ["HF_TOKEN"].{then}'
        )
