"""Notice that the user's code has changed since it trained a run, and fall back on the run's copy."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from lmexp.config import Config
from lmexp.config.schema import check_plain_keys
from lmexp.config.stored import checked_config, without_stray_sizes
from lmexp.console import warn_once
from lmexp.store import RunFolder
from lmexp.store.code import checksums_of, copy_path, import_roots, locate_sources
from lmexp.store.inline_code import MAIN, inline_checksums


def runnable_config(folder: RunFolder, config_dirs: Sequence[str], step: int | None = None) -> Config:
    """The run's config, able to import the code that trained it up to `step`."""
    config = checked_config(folder)
    given = [str(Path(each).absolute()) for each in config_dirs]
    config["run"]["import_paths"] = list(dict.fromkeys([*given, *config["run"]["import_paths"]]))
    recorded = folder.own_code(step)
    copy, present = copy_path(folder.path.absolute(), recorded), _present(config, recorded)
    if copy.is_dir() and present.items() < recorded.items():  # some files are gone, and none has been edited
        gone = ", ".join(recorded.keys() - present.keys())
        warn_once(f"Using the run's copy of your code in {copy}, since these files are gone: {gone}.")
        config["run"]["import_paths"].insert(0, str(copy))
    warn_of_changed_code(config, folder, step)
    if not folder.config_backup and not config["model"]["_target_"].startswith("lmexp."):  # of the first release
        check_plain_keys(config)  # which makes the model importable
        config["model"] = without_stray_sizes(config["model"])
    return config


def trained_code(folder: RunFolder, step: int | None) -> list[str]:
    """The run's copy of the user's files, as a config folder, if they have been edited since."""
    recorded = folder.own_code(step)
    copy = copy_path(folder.path.absolute(), recorded)
    edited = [name for name, checksum in _present(folder.config, recorded).items() if checksum != recorded[name]]
    if not (edited and copy.is_dir()):
        return []
    warn_once(f"Using the run's copy of your code in {copy}, since these files have changed: {', '.join(edited)}.")
    return [str(copy)]


def warn_of_changed_code(config: Config, folder: RunFolder, step: int | None = None) -> None:
    recorded = folder.own_code(step)
    present = _present(config, recorded)
    undefined = {name for name in recorded.keys() - present.keys() if name.startswith(MAIN)}  # refused if it is needed
    if changed := [name for name in recorded if present.get(name) != recorded[name] and name not in undefined]:
        copy = copy_path(folder.path.absolute(), recorded)
        advice = f" To use the run's copy instead, add --config-dir {shlex.quote(str(copy))}" if copy.is_dir() else ""
        warn_once(f"Your code has changed since it trained {folder.path.absolute()}: {', '.join(changed)}.{advice}")


def _present(config: Config, recorded: dict[str, str]) -> dict[str, str]:
    return checksums_of(locate_sources(recorded, import_roots(config))) | inline_checksums(config)
