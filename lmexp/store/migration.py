"""Bring a stored config up to date: a key that it lacks means what the code did when it was written."""

from typing import Any

ADDED_KEYS: dict[str, dict[str, Any]] = {
    "run": {"model_overrides": []},
    "lmexp.data.Text": {"max_bad_rows": 0},
}
"""The keys added since format version 1, each with the value that does what was done without it.

They are listed under a component's `_target_`, or under a section such as "train"; "" is the top level.
"""


def migrate(node: dict[str, Any], section: str = "") -> dict[str, Any]:
    inner = {
        key: migrate(value, f"{section}.{key}".lstrip(".")) if isinstance(value, dict) else value
        for key, value in node.items()
    }
    added = ADDED_KEYS.get(str(node.get("_target_", section)), {})
    return inner | {key: value for key, value in added.items() if key not in node}
