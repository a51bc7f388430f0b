"""Read overrides by Hydra's grammar, adding the quotes that it wants around a path or other text."""
# pathlib raises on a name that is too long, or on an unknown user's home.
# ruff: noqa: PTH100, PTH110, PTH111

import os
import re
from collections.abc import Sequence

from lmexp.config.hydra_compat import ChoiceSweep, HydraException, Override, parse_override
from lmexp.config.keys import is_path, key_of
from lmexp.errors import UserError
from lmexp.store.files import escape

OTHER_PATH_KEYS = ("run.dir", "model.name", "parallel.config", ".template", ".labels", "_file", "_paths")
ITEM = re.compile(r"""\s*(?:'.*?'|".*?")(?=,|$)|(?:\$\{.*?\}|[^,])+""")  # of a sweep or a list
SYNTAX = re.compile(r"""[\[{'"]|\w+\(""")  # how a list, a dictionary, a quoted string or a function begins


def parse(overrides: Sequence[str]) -> list[Override]:
    parsed = []
    for override in overrides:
        if not (readable := _read(_with_quotes(override))):
            raise UserError(
                f"Cannot read the override {override!r:.200}. Write key=value, and quote a value that holds commas, "
                f"brackets or other marks: \"{key_of(override)}='...'\"."
            )
        parsed.append(readable)
    return parsed


def with_quotes(overrides: Sequence[str]) -> list[str]:
    return [str(each.input_line) for each in parse(overrides)]


def quote(value: object, interpolate: bool = False) -> str:
    """A string as the value of an override."""
    text = str(value) if interpolate else escape(str(value))
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + "\\'" * len(found[2]), text) + "'"


def _with_quotes(override: str) -> str:
    """Hydra's reading stands, unless it has none, or the text as typed names files and its reading does not."""
    (left, _, text), key, read = override.partition("="), key_of(override), _read(override)
    names_path = is_path(key) or key.endswith(OTHER_PATH_KEYS)
    if not text or (read and (not names_path or _is_sound(read, key, text))):
        return override
    spell = _quote_path if names_path else quote
    if paths := _existing_paths(text):
        return f"{left}={','.join(map(spell, paths))}"
    if _exists(re.sub(r"(/[\w.*?-]*)+$", "", text)):  # a new name or a glob, in a folder that exists
        return f"{left}={spell(text)}"
    is_new_folder = key == "run.dir" and not (read and (read.is_sweep_override() or isinstance(read.value(), str)))
    if is_new_folder or (read and isinstance(read.value(), int | float)):
        return f"{left}={spell(text, interpolate='}' in text)}"
    if read:
        return override
    is_list = text[0] + text[-1] == "[]"
    inner = text[1:-1] if is_list else text
    items = [spell(path) for path in _existing_paths(inner)] or [
        each if _read(f"key={each}") or (SYNTAX.match(each) and not names_path) else spell(each, "}" in each)
        for each in map(str.strip, ITEM.findall(inner))
    ]
    return f"{left}={'[' * is_list}{','.join(items)}{']' * is_list}"


def _is_sound(read: Override, key: str, text: str) -> bool:
    if (value := read.value()) is None:
        return key != "data.path"  # the others may be null
    values = value.list if isinstance(value, ChoiceSweep) else value if isinstance(value, list) else [value]
    return not re.search(r"\$\{|^\?\?\?$", text) and all(each == text or _exists(each) for each in values)


def _existing_paths(text: str) -> list[str]:
    """Split at commas, if that gives only paths that exist. A path may hold commas too, as a sweep's jobs do."""
    if all(map(_exists, items := text.split(","))):
        return items
    for end in (found.start() for found in re.finditer(",", text)):
        if _exists(text[:end]) and (rest := _existing_paths(text[end + 1 :])):
            return [text[:end], *rest]
    return [text] if _exists(text) else []


def _exists(path: object) -> bool:
    return isinstance(path, str) and os.path.exists(os.path.expanduser(path))


def _quote_path(value: object, interpolate: bool = False) -> str:
    """`???` would be a missing value, and `~$notes.txt` an unknown user's home."""
    is_misread = value == "???" or os.path.expanduser(str(value)).startswith("~")
    return quote(os.path.abspath(str(value)) if is_misread else value, interpolate)


def _read(override: str) -> Override | None:
    try:
        return parse_override(override)
    except (HydraException, RecursionError):
        return None
