"""Runs with the same settings are seeds of one experiment only if they also have the same code and data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from lmexp.compare.settings import Settings, identity
from lmexp.compare.trials import Trial

CODE, DATA = "code_version", "data_version"


def split_by_versions(trials: list[Trial], settings: list[Settings]) -> list[Settings]:
    """Each trial's settings, with its version of whatever differs among those that share them."""
    groups = defaultdict(list)
    for trial, its_settings in zip(trials, settings, strict=True):
        groups[identity(its_settings)].append(trial)
    split = []
    for trial, its_settings in zip(trials, settings, strict=True):
        peers = groups[identity(its_settings)]
        versions: dict[str, list[Any]] = {
            CODE: [trial.code[name] for name in differing([each.code for each in peers])],
            DATA: [trial.data[name] for name in differing([each.data for each in peers])],
        }
        split.append(its_settings | {key: _short(version) for key, version in versions.items() if version})
    return split


def differing(checksums: Sequence[Mapping[str, Any]]) -> list[str]:
    """Of the names that all have. A sweep's jobs may each have imported files that only another needs."""
    shared = set(checksums[0]).intersection(*checksums) if checksums else ()
    return sorted(name for name in shared if any(each[name] != checksums[0][name] for each in checksums))


def _short(version: list[Any]) -> str:
    return xxhash.xxh32_hexdigest(identity(version).encode())
