"""Components that are defined in a notebook or a script, so that no module's file holds them."""

import dis
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from lmexp.store.code import checksums_of, sources_of, targets_in

MAIN = "__main__."


def inline_components(config: dict[str, Any]) -> dict[str, Any]:
    """By their names in `__main__`."""
    names, main = [each.removeprefix(MAIN) for each in targets_in(config) if each.startswith(MAIN)], _main()
    return {name: main[name] for name in names if name in main}


def inline_checksums(config: dict[str, Any]) -> dict[str, str]:
    """From bytecode, because the source of a cell's class is not kept."""
    checksums = {}
    for name, component in inline_components(config).items():
        seen: set[object] = set()
        checksums[MAIN + name] = xxhash.xxh3_64_hexdigest(repr(list(_definition(component, seen))).encode())
        helpers = sources_of([each for each in seen if isinstance(each, str)], config)
        checksums |= {f"{MAIN}{name}'s {file}": checksum for file, checksum in checksums_of(helpers).items()}
    return checksums


def inline_folder() -> Path:
    """The script's, or a notebook's working directory."""
    return Path(_main().get("__file__") or "notebook").absolute().parent


def _definition(value: Any, seen: set[object]) -> Iterator[object]:
    """With the classes, functions and constants of `__main__` that it uses. `seen` gains its modules' names."""
    parts: list[Any] = []
    if isinstance(value, bool | int | float | str | bytes | None):
        yield value
    elif isinstance(value, tuple | list | dict):
        parts = [*value.items()] if isinstance(value, dict) else [*value]
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        used = [each.argval for each in dis.get_instructions(value) if each.opname == "LOAD_GLOBAL"]
        parts = [*value.co_consts, *map(_main().get, used)]
    elif isinstance(value, property | staticmethod | classmethod):
        parts = [value.fget if isinstance(value, property) else value.__func__]
    elif isinstance(value, ModuleType):
        seen.add(value.__name__)
    elif isinstance(value, FunctionType | type):
        yield value.__module__, value.__qualname__
        seen.add(value.__module__)
        if value.__module__ != "__main__" or value in seen:
            return
        seen.add(value)
        if isinstance(value, type):  # less what Python adds, some of it only when it is first asked for
            own = [each for name, each in vars(value).items() if callable(each) or not name.startswith("__")]
            parts = [*value.__bases__, *own]
        else:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, *cells]
    for part in parts:
        yield from _definition(part, seen)


def _main() -> dict[str, Any]:
    return vars(sys.modules["__main__"])
