"""The small files of a run folder, written so that a crash leaves the old version or the new one."""

import io
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from lmexp.errors import RunError, UserError
from lmexp.store.lock import check_lock

FORMAT_VERSION = 1
PARTIAL = "partial_"  # starts the name of whatever is still being written
_LOADER = get_yaml_loader()


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(item, change) for item in value]
    return change(value)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    finite = map_leaves(value, lambda leaf: None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf)
    return json.dumps(finite, indent=indent) + "\n"


def escape(config: Any) -> Any:
    """Keep OmegaConf from reading `${` in a string as an interpolation."""
    return map_leaves(config, lambda leaf: re.sub(r"(\\*)\$\{", r"\1\1\\${", leaf) if isinstance(leaf, str) else leaf)


def to_yaml(config: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(escape(config))


def read_yaml(path: Path, resolve: bool = True) -> dict[str, Any]:
    """Without `resolve`, an interpolation stays text, and reads nothing from the environment."""
    try:
        text = path.read_text(encoding="utf-8")
        if "${" in text or "!!" in text:  # OmegaConf checks interpolations, and the types that tags name
            config = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)), resolve=resolve)
        else:
            config = map_leaves(_parse_yaml(text), lambda leaf: leaf)
    except (OSError, UnicodeError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read {path} as UTF-8 YAML: {error}") from None
    if not isinstance(config, dict):
        raise UserError(f"{path} is not a config: its top level must map keys to values.")
    return {str(key): value for key, value in config.items()}


@lru_cache(maxsize=32)  # a launch reads a run's config many times, and its backup is the same text
def _parse_yaml(text: str) -> Any:
    """By OmegaConf's rules, with libyaml's faster parser. Its composer is left out, since deep nesting crashes it."""
    loader = _LOADER(text)
    if yaml.__with_libyaml__:
        events = yaml.CBaseLoader(text)
        for method in ("check_event", "get_event", "peek_event"):
            setattr(loader, method, getattr(events, method))
    return {} if (config := loader.get_single_data()) is None else config


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        check_lock(path)
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Fix that, then repeat the command.") from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A file that cannot be read for the moment is not damaged, and must not be treated so."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}. Fix that, then repeat the command.") from None


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    partial = path.with_name(PARTIAL + path.name)
    with writing(path):
        with partial.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def flush(*paths: Path) -> None:
    """Make files, or the names in folders, survive a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with writing(path):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_format(stored: dict[str, Any], path: Path, newest: int = FORMAT_VERSION) -> None:
    if stored["format_version"] > newest:
        raise UserError(
            f"{path} has format version {stored['format_version']}, and this lmexp reads up to "
            f"version {newest}: upgrade lmexp."
        )
