"""Warnings about a run that is allowed."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from lmexp.run.checks import faults_of, group_sizes, idle_routers, is_unbalanced
from lmexp.run.summary import short_name

if TYPE_CHECKING:
    from lmexp.run.parts import Run


def notes_on(run: Run) -> list[str]:
    """What is allowed, and may not be what the user meant. Call it while the model is still whole."""
    notes = [*run.layout.notes, *dict.fromkeys([*faults_of(run), *idle_routers(run)])]
    notes += [
        f"train.param_groups has nothing to train under {group['match']!r}: all that it fits is frozen, or taken "
        "by an earlier group."
        for group in group_sizes(run)["param_groups"][:-1]
        if not group["parameters"]
    ]
    if is_unbalanced(run):
        notes.append(
            "With model.balance=null this wrapped mixture trains with no load-balancing loss, so its experts may fall "
            "out of use. A new run or a fork can set model.balance=row."
        )
    optimizer = short_name(run.config["optimizer"])
    if any(map(run.config["model"].get, ("base_width", "base_layers"))) and not re.search("Adam|^Muon$", optimizer):
        notes.append(f"Rates transfer for Adam and Muon. {optimizer} gets Adam's factors, which may not suit it.")
    if run.adapter and run.adapter.base != "auto" and not run.dims.packs_base:
        notes.append(
            f"This layout holds the {run.adapter.base} base as floats. The curve is the same, but no memory is saved: "
            "parallel=ddp, fsdp and pipeline keep it packed."
        )
    return notes
