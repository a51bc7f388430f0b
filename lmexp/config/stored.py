"""Hold a stored config against the one that is about to run."""

from typing import Any

from lmexp.config.components import defaults_of, is_component
from lmexp.config.composition import Config
from lmexp.config.keys import differences, experiment_of


def experiment_changes(stored: Config, current: Config) -> list[str]:
    """One line for each key by which the two are different experiments."""
    return differences(experiment_of(with_gained_arguments(stored, current)), experiment_of(current))


def with_gained_arguments(stored: Any, current: Any) -> Any:
    """An argument that a user's class has gained since stands at its default. Only `current`'s code is imported."""
    if not (isinstance(stored, dict) and isinstance(current, dict)):
        return stored
    completed = {key: with_gained_arguments(value, current.get(key)) for key, value in stored.items()}
    gained = current.keys() - stored.keys()
    if gained and is_component(current) and stored.get("_target_") == current["_target_"]:
        completed |= {name: value for name, value in defaults_of(current).items() if name in gained}
    return completed
