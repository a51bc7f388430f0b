"""What a component's bases say of it. A class goes on from another in a run if both build on the same one."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lmexp.config.components import accepts, locate
from lmexp.config.keys import Config
from lmexp.errors import UserError
from lmexp.store import RunFolder

KIND = "objective_kind"  # in a run's provenance, so that nobody has to import its class
VALIDATES_ON = "validates_on"  # likewise, so that nobody has to open its data
BUILT_IN = "lmexp.objectives"


def bases_of(node: Config) -> tuple[type, ...]:
    """Its class first. A function has none, and neither has a class that is gone."""
    with suppress(UserError):
        return getattr(locate(node.get("_target_")), "__mro__", ())
    return ()


def shared_keys(old: Config, new: Config) -> set[str]:
    """Those of `old` that mean the same to `new`'s class, since a base of both takes them."""
    shared = set(bases_of(old)) & set(bases_of(new))
    constructors = [vars(base)["__init__"] for base in shared if "__init__" in vars(base)]
    named = {key for each in constructors for key in inspect.signature(each).parameters}
    return {key for key in old if key in named and accepts(new, key)}


def kind_of(objective: Config) -> str:
    """The first of its bases to define a loss: `lmexp.objectives.Dpo` for every class that builds on that."""
    from lmexp.objectives import Objective

    for base in reversed(bases_of(objective)):
        if base is not Objective and vars(base).keys() & {"losses", "token_losses"}:
            return f"{BUILT_IN if base.__module__.startswith(BUILT_IN) else base.__module__}.{base.__name__}"
    return objective["_target_"]


def recorded_names(config: Config, provenance: Mapping[str, Any]) -> set[str | None]:
    """Two runs have the same objective if they share one of these. Earlier releases recorded no kind."""
    target = (config.get("objective") or {}).get("_target_")
    return {target, provenance.get(KIND, target)}


def goes_on_from(config: Config, parent: RunFolder, own: RunFolder | None = None) -> bool:
    """Whether its objective is the parent's or of that kind, and so keeps that one's state and reference."""
    objective = config["objective"]
    names = recorded_names(config, own.provenance) if own else {objective["_target_"], kind_of(objective)}
    return not recorded_names(parent.config, parent.provenance).isdisjoint(names)


def forms_of(data: Config) -> set[str]:
    """What the source holds, or the sources of a mix: "examples", running "text", or both."""
    from lmexp.data import Mix  # which a misspelt key does not wait for

    if Mix in (bases := bases_of(data)):
        return {form for each in data["sources"].values() if isinstance(each, dict) for form in forms_of(each)}
    return {"examples" if bases and getattr(bases[0], "holds_examples", False) else "text"}
