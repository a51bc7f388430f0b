"""`train.freeze` and `train.param_groups`: choose parameters by globs over the plain model's names."""

import difflib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lmexp.errors import UserError

Rule = Mapping[str, Any]
"""An entry of `train.param_groups`."""


def matching(model: nn.Module, pattern: str, key: str) -> set[nn.Parameter]:
    """A tied weight is matched by any of its names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    if found := {weight for name, weight in named.items() if fnmatchcase(name, pattern)}:
        return found
    examples = difflib.get_close_matches(pattern, named, n=3, cutoff=0)
    raise UserError(
        f"{key} has the pattern {pattern!r}, which fits no parameter. It must fit a whole name, with * for any part of "
        f"it. The closest names are {', '.join(examples)}."
    )


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for pattern in patterns:
        for weight in matching(model, pattern, "train.freeze"):
            weight.requires_grad_(False)
    if patterns and not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("train.freeze leaves nothing to train: narrow its patterns.")


def first_rules(model: nn.Module, rules: Sequence[Rule]) -> dict[nn.Parameter, int]:
    """The index of the first rule that fits, for each parameter that has one."""
    first: dict[nn.Parameter, int] = {}
    for index, rule in enumerate(rules):
        first = dict.fromkeys(matching(model, rule["match"], "train.param_groups"), index) | first
    return first
